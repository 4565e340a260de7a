"""Stored pickles of results look for their classes here."""

from nqk._model.results import FileResult as FileResult
from nqk._model.results import TensorResult as TensorResult
