// Runs a model in onnxruntime-web: node run.mjs PACKAGES_FOLDER MODEL, with inputs as JSON on stdin.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [folder, model] = process.argv.slice(2);
const ort = createRequire(resolve(folder, "index.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(model));
const given = Object.entries(JSON.parse(readFileSync(0, "utf8")));
const feeds = given.map(([name, { type, values, shape }]) => [
  name,
  new ort.Tensor(type, type === "int64" ? values.map(BigInt) : values, shape),
]);
const outputs = await session.run(Object.fromEntries(feeds));
const listed = session.outputNames.map((name) => [outputs[name].dims, [...outputs[name].data]]);
console.log(JSON.stringify(listed));
