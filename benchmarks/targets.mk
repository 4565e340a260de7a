# The benchmarks' targets. The Makefile defines RUN, INSTALLED and ARGS.

# Where runs, and the snapshot of the last one's code, are saved.
BENCH_FOLDER = build/bench
# For bench-compare: a commit to time in place of the snapshot.
COMMIT =
# For bench-compare: a public function to run at half speed, or "each", to see it fail.
SLOW =

BENCH = $(RUN) -m pytest benchmarks --quiet --benchmark-quiet --folder=$(BENCH_FOLDER)

.PHONY: bench bench-quick bench-compare bench-shapes bench-publish

bench: $(INSTALLED)-test $(INSTALLED)-hosts llama-cpp
	$(BENCH) --save $(ARGS)

bench-quick: $(INSTALLED)-test $(INSTALLED)-hosts llama-cpp
	$(BENCH) --save --suite=quick $(ARGS)

bench-compare: $(INSTALLED)-test $(INSTALLED)-hosts
	$(BENCH) --compare $(if $(COMMIT),--commit="$(COMMIT)") $(if $(SLOW),--slow=$(SLOW)) $(ARGS)

bench-shapes: $(INSTALLED)-test
	$(BENCH) --suite=shapes $(ARGS)

bench-publish: $(INSTALLED)-test $(INSTALLED)-hosts
	$(RUN) -m benchmarks.publish $(BENCH_FOLDER)
