"""An ONNX model with the folder that has its configs and its tokenizer."""

from functools import cached_property
from typing import TYPE_CHECKING, Self

from nqk._containers.onnx.container import Onnx
from nqk._containers.onnx_folders.names import ANY, choose_graphs, inner_of, listed
from nqk._errors import OptionError, keyword
from nqk._model.folders import Folder
from nqk._model.reading import SourceFile
from nqk._model.tensors import Model, QuantizedMatrix, StoredTensor

if TYPE_CHECKING:
    from nqk._containers.onnx.model import OnnxModel


class Export(Model):
    """One graph or several, such as an encoder and a decoder. They are fetched on first use."""

    def __init__(self, folder: Folder, names: list[str]) -> None:
        self.folder, self.names, self.path = folder, names, folder.path
        self.notes = [*folder.notes, f"Read {listed(names)} of {folder.describe()}."]

    @classmethod
    def within(cls, folder: Folder, pattern: str = ANY) -> Self:
        if not folder.keeps_downloads:
            raise OptionError(f"{keyword('shard_by_shard')} does not apply to ONNX; leave it out")
        return cls(folder, choose_graphs(folder, pattern))

    @classmethod
    def around(cls, model: "OnnxModel") -> Self:
        """A file that was named by itself."""
        path = model.path.absolute()
        top = path.parents[path.parent.name == "onnx"]
        export = cls(Folder(top), [path.relative_to(top).as_posix()])
        export.graphs, export.path, export.notes = [model], model.path, []
        return export

    def fetch(self, name: str) -> SourceFile:
        self.folder.download([name])
        return self.folder.fetch(name)

    def _open(self, name: str) -> "OnnxModel":
        def fetch_data(location: str) -> None:
            if self.folder.has(data := inner_of(name) + location):
                self.folder.download([data])

        return Onnx.open(self.fetch(name).path, fetch_data)

    @cached_property
    def graphs(self) -> list["OnnxModel"]:
        return [*map(self._open, self.names)]

    def only_graph(self) -> "OnnxModel":
        """For a run that takes one file."""
        name, *others = self.names
        if others:
            raise OptionError(
                f"{self.folder.describe()} is a model of several ONNX files ({listed(self.names)}),"
                " which can be quantized together only into a folder; for anything else, pick one,"
                f" as with {keyword('onnx_file', name)}"
            )
        (graph,) = self.graphs
        notes = [*self.notes, *graph.notes]
        if self.folder.has(settings := f"{name}.json"):  # as a Piper voice has
            notes.append(f"It needs {self.folder.describe(settings)} too, which is not copied.")
        graph.notes = [*dict.fromkeys(notes)]
        return graph

    @property
    def tensors(self) -> list[StoredTensor]:  # type: ignore[override]
        return self.only_graph().tensors

    @property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        return [file for graph in self.graphs for file in graph.files]

    def quantized_matrices(self) -> list[QuantizedMatrix]:
        return self.only_graph().quantized_matrices()
