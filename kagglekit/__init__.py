"""Multi-label audio tagging for Kaggle: train on a table of labelled clips, then score audio or write a submission.

    import kagglekit as kk

    data = kk.read_dataset("train.csv")        # the audio is searched for beside the table
    model = kk.train(data, out="runs/base")    # one network per fold; model.score is out-of-fold
    scores = kk.predict(model, "test")         # DataFrame, ids x classes
    kk.submit(model, "competition", time_limit=3600)

Data         read_dataset, Dataset, concat, make_folds, extract
Training     search_ensemble, train, Recipe, get_recipe, tune, distill, train_freesound
Encoders     Encoder, extract_embeddings, adopt_encoder
Models       Ensemble, load, adopt, blend, fit_postprocessing, optimize
Analysis     inspect_dataset, evaluate_model, compare_models, audit, write_report
Scoring      predict, frame_scores, average, smooth, detect_events, write_events
Kaggle       submit, SubmissionLayout, Extra, write_submission, bundle
Modules      metrics, plots, sonyc, models, features, windows, augment, losses, ict, limits

Everything is documented offline. `help(kk.train)` gives a function's parameters and an example, `help(kk.Recipe)`
describes every training keyword, and `kagglekit --help` lists the commands. Messages go to standard error through
`logging.getLogger("kagglekit")`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Editors and type checkers read these imports. At run time, __getattr__ imports each name on first use, so that
# `import kagglekit` loads neither NumPy nor torch.
if TYPE_CHECKING:
    from . import augment, features, ict, limits, losses, metrics, models, plots, sonyc, windows
    from .aggregation import average, smooth
    from .blending import blend
    from .dataset import Dataset, concat
    from .dataset_inspection import inspect_dataset
    from .dataset_reader import read_dataset
    from .embeddings import extract_embeddings
    from .encoder_adoption import adopt_encoder
    from .encoders import Encoder
    from .ensemble import Ensemble
    from .ensemble_search import search_ensemble
    from .evaluation import audit
    from .event_tables_writer import write_events
    from .events import detect_events
    from .features import extract
    from .folds import make_folds
    from .freesound import train_freesound
    from .inference import frame_scores, predict
    from .kaggle_bundle import bundle
    from .loading import load
    from .members import adopt
    from .model_comparison import compare_models
    from .model_evaluation import evaluate_model
    from .optimization import optimize
    from .postprocessing_fitting import fit_postprocessing
    from .predictors import Extra
    from .presets import get_recipe
    from .recipes import Recipe
    from .report import write_report
    from .submission import submit
    from .submission_file import write_submission
    from .submission_layouts import SubmissionLayout
    from .training import distill, train
    from .tuning import tune

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "Encoder",
    "Ensemble",
    "Extra",
    "Recipe",
    "SubmissionLayout",
    "adopt",
    "adopt_encoder",
    "audit",
    "augment",
    "average",
    "blend",
    "bundle",
    "compare_models",
    "concat",
    "detect_events",
    "distill",
    "evaluate_model",
    "extract",
    "extract_embeddings",
    "features",
    "fit_postprocessing",
    "frame_scores",
    "get_recipe",
    "ict",
    "inspect_dataset",
    "limits",
    "load",
    "losses",
    "make_folds",
    "metrics",
    "models",
    "optimize",
    "plots",
    "predict",
    "read_dataset",
    "search_ensemble",
    "smooth",
    "sonyc",
    "submit",
    "train",
    "train_freesound",
    "tune",
    "windows",
    "write_events",
    "write_report",
    "write_submission",
]

# The module that defines each public function and class. The other names in __all__ are submodules.
_DEFINING_MODULES = {
    "Dataset": "dataset",
    "Encoder": "encoders",
    "Ensemble": "ensemble",
    "Extra": "predictors",
    "Recipe": "recipes",
    "SubmissionLayout": "submission_layouts",
    "adopt": "members",
    "adopt_encoder": "encoder_adoption",
    "audit": "evaluation",
    "average": "aggregation",
    "blend": "blending",
    "bundle": "kaggle_bundle",
    "compare_models": "model_comparison",
    "concat": "dataset",
    "detect_events": "events",
    "distill": "training",
    "evaluate_model": "model_evaluation",
    "extract": "features",
    "extract_embeddings": "embeddings",
    "fit_postprocessing": "postprocessing_fitting",
    "frame_scores": "inference",
    "get_recipe": "presets",
    "inspect_dataset": "dataset_inspection",
    "load": "loading",
    "make_folds": "folds",
    "optimize": "optimization",
    "predict": "inference",
    "read_dataset": "dataset_reader",
    "search_ensemble": "ensemble_search",
    "smooth": "aggregation",
    "submit": "submission",
    "train": "training",
    "train_freesound": "freesound",
    "tune": "tuning",
    "write_events": "event_tables_writer",
    "write_report": "report",
    "write_submission": "submission_file",
}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _DEFINING_MODULES:
            module = import_module(f".{_DEFINING_MODULES[name]}", __name__)
            return getattr(module, name)
        if name in __all__:
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
