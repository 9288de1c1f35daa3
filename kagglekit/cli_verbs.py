"""The declaration of each verb of the `kagglekit` command: its arguments and their help."""

from collections.abc import Sequence
from dataclasses import replace

from . import cli_commands
from .cli_arguments import Argument, Command, parse_optional_column, parse_value
from .event_formats import EVENT_FORMATS
from .presets import RECIPES
from .recipes import CHOICES

_MEAN_METHODS = ("geometric", "logit", "arithmetic", "rank")

_MODEL = Argument("model", "Model directory.")
_LABEL_TABLE = Argument(
    "table", "Label table (CSV, Excel or Parquet), Raven or Audacity files, or a directory of class directories."
)
_MODELS = Argument("models", "Model directories.", nargs="+")
_SCORE_TABLE = Argument("table", "CSV table of scores, ids x classes.")
_AUDIO = Argument("audio", "A directory or zip archive of audio, or one or more audio files.", nargs="+")
_COMPETITION = Argument("competition", "Competition directory, which contains sample_submission.csv.")
_ANNOTATIONS = Argument("annotations", "SONYC annotations.csv file.")
_TAXONOMY = Argument("taxonomy", "SONYC taxonomy YAML file.")

_OUT_MODEL = Argument("--out", "New directory for the resulting model.", metavar="DIRECTORY")
_OUT_TABLE = Argument("--out", "CSV file to write.", default="standard output", metavar="FILE")
_OUT_SUBMISSION = Argument("--out", "Submission file to write.", default="submission.csv", metavar="FILE")
_LEVEL = Argument("--level", "Level of the taxonomy.", default="coarse", choices=("coarse", "fine"))
_RECIPE = Argument(
    "--recipe", "Named recipe, which the recipe options override.", default="default", choices=tuple(RECIPES)
)
_METRIC = Argument("--metric", "Metric to compute.", default="the model's", choices=CHOICES["metric"])
_LAYOUT = Argument(
    "--layout",
    "Layout of the submission.",
    default="inferred from the sample submission",
    choices=("probabilities", "one_class", "top_k", "threshold", "long_probability", "long_boolean"),
)
_SCORED_DATA = Argument(
    "--data", "Label table of the clips to score.", default="the stored out-of-fold predictions", metavar="TABLE"
)
_BATCH_SIZE = Argument(
    "--batch-size", "Number of windows per batch.", default="automatic", metavar="COUNT", type=parse_value
)
_PRECISION = Argument(
    "--precision",
    "Floating-point precision. `auto` may select a faster format that stays within 0.01 of float32 on average.",
    default="auto",
    choices=CHOICES["precision"],
)
_DEVICES = Argument(
    "--devices",
    "Devices to use, such as `cuda:0 cuda:1` or `cpu`, or the number of devices.",
    default="every GPU, or else the CPU",
    metavar="DEVICE",
    nargs="+",
    type=parse_value,
)
_SKIP_BAD = Argument(
    "--skip-bad", "Skip audio files that cannot be read, instead of failing.", default="False", is_switch=True
)
_UNLABELLED = Argument(
    "--unlabelled", "Directory or zip archive of unlabelled audio to train on.", default="none", metavar="PATH"
)
_NOISY = Argument(
    "--noisy", "Label table of further clips whose labels are unreliable.", default="none", metavar="TABLE"
)
_CACHE = Argument(
    "--cache",
    "Directory of the feature cache.",
    default="$KAGGLEKIT_CACHE, or else ~/.cache/kagglekit",
    metavar="DIRECTORY",
)
_SPLIT_SEGMENTS = Argument(
    "--segment-seconds",
    "Split each file into segments of this duration, and write one row per segment.",
    default="one row per file",
    metavar="SECONDS",
    type=parse_value,
)
_ENCODER = Argument(
    "--encoder",
    "Hub name, directory, .onnx file or .tflite file, or a JSON object with the keywords of `Encoder`.",
    metavar="SOURCE",
    type=parse_value,
)

DATASET_OPTIONS = (
    Argument(
        "--audio",
        "Directory or zip archive with the audio of the main table.",
        default="searched for beside the table",
        metavar="PATH",
    ),
    Argument("--id-column", "Column of clip ids or file names.", default="detected", metavar="COLUMN"),
    Argument("--label-column", "Column of labels.", default="detected, or one column per class", metavar="COLUMN"),
    Argument(
        "--group-column",
        "Column of groups. A group stays within one fold. `False` ignores groups.",
        default="a column that names the source recording, such as `group`, `src_file` or `fsID`",
        metavar="COLUMN",
        type=parse_optional_column,
    ),
    Argument(
        "--fold-column",
        "Column of fold numbers, in which -1 marks a clip that is always trained on. `False` ignores it.",
        default="a column named `fold` or `kfold`, if there is one",
        metavar="COLUMN",
        type=parse_optional_column,
    ),
    Argument("--weight-column", "Column of sampling weights.", default="equal weights", metavar="COLUMN"),
    Argument(
        "--start-column",
        "Column of onsets, which makes the rows events. `False` ignores times.",
        default="detected",
        metavar="COLUMN",
        type=parse_optional_column,
    ),
    Argument("--end-column", "Column of the events' offsets or lengths.", default="detected", metavar="COLUMN"),
    Argument(
        "--label-separator",
        "Text between the labels in a cell. `False` keeps each cell as one label.",
        default="detected",
        metavar="TEXT",
        type=parse_optional_column,
    ),
    Argument(
        "--missing-targets",
        "Meaning of an empty cell in a class column.",
        default="masked, unless the table has no zeros, which is an error",
        choices=("negative", "mask"),
    ),
    Argument("--events", "Event times for the recordings of the main table.", default="none", metavar="TABLE"),
    Argument("--absences", "Labels that are confirmed to be absent.", default="none", metavar="TABLE"),
    Argument(
        "--classes",
        "Class names of the main table, in order.",
        default="every class in the table",
        metavar="NAME",
        nargs="+",
    ),
    Argument(
        "--secondary",
        "Target of the labels in a `secondary_labels` column: a number from 0 to 1, or `mask` to ignore them.",
        default="1.0",
        metavar="TARGET",
        type=parse_value,
    ),
    Argument(
        "--segment-seconds",
        "Duration of the segments whose ids have the form `<stem>_<end second>`.",
        default="inferred from the ids",
        metavar="SECONDS",
        type=parse_value,
    ),
)

_RUN_OPTIONS = (
    Argument("--out", "Run directory. If it contains the same unfinished run, that run resumes.", metavar="DIRECTORY"),
    _CACHE,
    Argument(
        "--time-limit",
        "Time after which the run is saved and stops. The same command resumes it.",
        default="no limit",
        metavar="SECONDS",
        type=parse_value,
    ),
    Argument(
        "--resume-from",
        "Directory of an earlier, unfinished run to continue in --out.",
        default="none",
        metavar="DIRECTORY",
    ),
    _DEVICES,
    _SKIP_BAD,
)


def _create_code_option(names: Sequence[str]) -> Argument:
    """Return the --code option of a verb that takes `names` from the user's Python file."""
    quoted_names = ", ".join(f"`{name}`" for name in names)
    description = f"Python file to run. These names are used if it defines them: {quoted_names}."
    return Argument("--code", description, default="none", metavar="FILE")


_LOAD_CODE = _create_code_option(cli_commands.LOAD_CODE_NAMES)
_TRAIN_CODE = _create_code_option(cli_commands.TRAIN_CODE_NAMES)

_TRAIN_ARGUMENTS = (
    _LABEL_TABLE,
    *_RUN_OPTIONS,
    _RECIPE,
    Argument(
        "--valid",
        "Label table of validation clips. One network is then trained, unless --folds is passed too.",
        default="cross-validation",
        metavar="TABLE",
    ),
    _NOISY,
    _UNLABELLED,
    Argument(
        "--background",
        "Directory, zip archive or label table of audio to mix into the training windows.",
        default="none",
        metavar="PATH",
    ),
    Argument("--teacher", "Model directory whose scores serve as pseudo-labels.", default="none", metavar="MODEL"),
    Argument(
        "--only-folds",
        "Numbers of the folds to train.",
        default="every fold",
        metavar="FOLD",
        nargs="+",
        type=parse_value,
    ),
    _TRAIN_CODE,
)

_SEARCH_ARGUMENTS = (
    _LABEL_TABLE,
    Argument("--out", "Model directory. If it contains the same search, that search resumes.", metavar="DIRECTORY"),
    Argument("--time-limit", "Time within which the command returns.", metavar="SECONDS", type=parse_value),
    Argument(
        "--inference-time-limit",
        "Time within which the result must load and score --inference-audio-seconds of audio.",
        default="no limit",
        metavar="SECONDS",
        type=parse_value,
    ),
    Argument(
        "--inference-audio-seconds",
        "Duration of the audio that --inference-time-limit applies to.",
        default="that of the table's clips",
        metavar="SECONDS",
        type=parse_value,
    ),
    replace(
        _DEVICES,
        name="--inference-devices",
        description="Devices that --inference-time-limit applies to.",
        default="those of training",
    ),
    replace(
        _ENCODER,
        name="--encoders",
        description=f"The encoders to try, or `None`. {_ENCODER.description}",
        default="auto",
        nargs="+",
    ),
    *(option for option in _RUN_OPTIONS if option.name not in ("--out", "--time-limit")),
    replace(_RECIPE, description="Named recipe of the CNN candidates."),
    _NOISY,
    _UNLABELLED,
    _TRAIN_CODE,
)

_TUNE_OPTIONS = (
    Argument(
        "--space",
        'JSON object that maps recipe keywords to [low, high], [low, high, "log"] or a list of names.',
        default="ranges of dropout, l2, batch_size and mixup",
        metavar="JSON",
        type=parse_value,
    ),
    Argument("--particles", "Number of trials per iteration.", default="5", metavar="COUNT", type=parse_value),
    Argument("--iterations", "Number of iterations of the swarm.", default="6", metavar="COUNT", type=parse_value),
)

_PREDICT_ARGUMENTS = (
    _MODEL,
    _AUDIO,
    _OUT_TABLE,
    _SPLIT_SEGMENTS,
    Argument(
        "--hop-seconds",
        "Time between the starts of consecutive segments.",
        default="their duration",
        metavar="SECONDS",
        type=parse_value,
    ),
    _PRECISION,
    _BATCH_SIZE,
    _SKIP_BAD,
    _DEVICES,
    _create_code_option(cli_commands.PREDICT_CODE_NAMES),
)

_DETECT_ARGUMENTS = (
    _MODEL,
    _AUDIO,
    Argument(
        "--out",
        "CSV file to write. For Raven and Audacity, a directory for one file per recording, or a .txt file.",
        metavar="PATH",
    ),
    Argument("--format", "File format of --out.", default="csv", choices=EVENT_FORMATS),
    Argument(
        "--thresholds",
        "Lowest probability of an event: a number, or a JSON object with one per class.",
        default="the model's",
        metavar="VALUE",
        type=parse_value,
    ),
    _PRECISION,
    _BATCH_SIZE,
    _SKIP_BAD,
    _DEVICES,
    _LOAD_CODE,
)

_SCORE_EVENTS_ARGUMENTS = (
    Argument("annotations", "The true events: a table, or Raven or Audacity files."),
    Argument("detections", "The detected events, in any of those formats."),
    Argument(
        "--segment-seconds",
        "Duration of the segments of `segment_f1`.",
        default="1.0",
        metavar="SECONDS",
        type=parse_value,
    ),
)

_POSTPROCESSING_ARGUMENTS = (
    _MODEL,
    _LABEL_TABLE,
    _OUT_MODEL,
    Argument(
        "--steps",
        "Steps to try.",
        default="all",
        choices=("aggregation", "shifts", "smoothing", "file_scaling", "thresholds"),
        metavar="STEP",
        nargs="+",
    ),
    replace(_METRIC, description="Metric to maximize."),
    _SKIP_BAD,
    _DEVICES,
    _LOAD_CODE,
)

_HIDDEN_SIZE = Argument(
    "--hidden-size",
    "Number of files in the hidden test set, for the forecast of the running time.",
    default="the competition's size, if it is known",
    metavar="COUNT",
    type=parse_value,
)
_KAGGLE_INPUT_DEFAULT = "searched for in $KAGGLEKIT_INPUT, or else /kaggle/input"
_SUBMIT_ARGUMENTS = (
    replace(_MODEL, default=_KAGGLE_INPUT_DEFAULT, nargs="?"),
    replace(_COMPETITION, default=_KAGGLE_INPUT_DEFAULT, nargs="?"),
    _OUT_SUBMISSION,
    Argument(
        "--time-limit",
        "Time within which the command returns, at least 10 seconds. `inf` removes the limit.",
        default="a bundle's own limit, the competition's in a Kaggle batch run, and otherwise no limit",
        metavar="SECONDS",
        type=parse_value,
    ),
    _PRECISION,
    Argument(
        "--segment-seconds",
        "Duration of the segments that the rows of the sample submission name.",
        default="inferred from the ids",
        metavar="SECONDS",
        type=parse_value,
    ),
    Argument("--audio", "Directory or zip archive of the test audio.", default="searched for", metavar="PATH"),
    _LAYOUT,
    _HIDDEN_SIZE,
    _DEVICES,
    _create_code_option(cli_commands.SUBMIT_CODE_NAMES),
)

_BUNDLE_ARGUMENTS = (
    _MODEL,
    Argument(
        "--out", "Directory for `dataset` and `kernel`. An earlier bundle in it is replaced.", metavar="DIRECTORY"
    ),
    Argument("--user", "Your Kaggle user name."),
    Argument("--competition", "Name of the competition in its Kaggle URL.", metavar="SLUG"),
    Argument(
        "--gpu", "Enable a GPU in the kernel.", default="True, unless the competition allows no GPU", is_switch=True
    ),
    replace(
        _create_code_option(cli_commands.SUBMIT_CODE_NAMES),
        description="Python file for the kernel to run. It may define `networks`, `extra` and `postprocess`.",
    ),
    Argument("--files", "Further files to copy beside the --code file.", default="none", metavar="FILE", nargs="+"),
    Argument(
        "--packages",
        "pip requirements that the --code file needs and Kaggle's image lacks.",
        default="none",
        metavar="REQUIREMENT",
        nargs="+",
    ),
    Argument(
        "--time-limit",
        "The competition's limit for the whole notebook, or `inf`. An unknown competition requires it.",
        default="the limit of Freesound 2019, or of BirdCLEF 2023 or later",
        metavar="SECONDS",
        type=parse_value,
    ),
    _HIDDEN_SIZE,
    _LAYOUT,
    Argument("--name", "Names the dataset NAME-model and the kernel NAME-run.", default="kagglekit-SLUG"),
)

_BLEND_ARGUMENTS = (
    _MODELS,
    _OUT_MODEL,
    Argument(
        "--weights",
        "One weight per model, or `fit` to maximize the out-of-fold metric.",
        default="equal weights",
        metavar="WEIGHT",
        nargs="+",
        type=parse_value,
    ),
    Argument("--method", "Mean of the members' scores.", default="geometric", choices=_MEAN_METHODS),
)

_AVERAGE_ARGUMENTS = (
    Argument("tables", "CSV tables of scores with the same ids.", nargs="+"),
    _OUT_TABLE,
    Argument(
        "--weights", "One weight per table.", default="equal weights", metavar="WEIGHT", nargs="+", type=parse_value
    ),
    Argument(
        "--method",
        "Mean of the scores. `rank` averages their ranks within each class.",
        default="geometric",
        choices=_MEAN_METHODS,
    ),
)

COMMANDS = {
    "demo": Command(
        cli_commands.run_demo,
        "Synthesize a small competition, train on it, write a submission and score it.",
        [Argument("--out", "New directory that keeps the files.", default="a temporary one", metavar="DIRECTORY")],
    ),
    "train": Command(
        cli_commands.run_train,
        "Train one network per fold from a label table.",
        _TRAIN_ARGUMENTS,
        reads_dataset=True,
        takes_recipe_keywords=True,
    ),
    "search-ensemble": Command(
        cli_commands.run_search_ensemble,
        "Train the best blend that fits a time limit.",
        _SEARCH_ARGUMENTS,
        reads_dataset=True,
        takes_recipe_keywords=True,
    ),
    "predict": Command(cli_commands.run_predict, "Score audio files and write a table.", _PREDICT_ARGUMENTS),
    "detect-events": Command(
        cli_commands.run_detect_events, "List when each class occurs in recordings.", _DETECT_ARGUMENTS
    ),
    "submit": Command(
        cli_commands.run_submit, "Score a competition's test audio within a time limit.", _SUBMIT_ARGUMENTS
    ),
    "write-submission": Command(
        cli_commands.run_write_submission,
        "Convert a table of scores to a validated submission.",
        [_SCORE_TABLE, _COMPETITION, _OUT_SUBMISSION, _LAYOUT],
    ),
    "bundle": Command(cli_commands.run_bundle, "Write a Kaggle dataset and an offline kernel.", _BUNDLE_ARGUMENTS),
    "blend": Command(cli_commands.run_blend, "Combine several models into one.", _BLEND_ARGUMENTS),
    "fit-postprocessing": Command(
        cli_commands.run_fit_postprocessing,
        "Copy a model and add the post-processing that improves its cross-fitted score.",
        _POSTPROCESSING_ARGUMENTS,
        reads_dataset=True,
    ),
    "average": Command(cli_commands.run_average, "Average tables of scores.", _AVERAGE_ARGUMENTS),
    "tune": Command(
        cli_commands.run_tune,
        "Search recipe keywords with particle swarm optimization.",
        [*_TRAIN_ARGUMENTS, *_TUNE_OPTIONS],
        reads_dataset=True,
        takes_recipe_keywords=True,
    ),
    "distill": Command(
        cli_commands.run_distill,
        "Train one student network on a model's scores.",
        [
            _MODEL,
            _LABEL_TABLE,
            *_RUN_OPTIONS,
            _RECIPE,
            _UNLABELLED,
            _create_code_option(cli_commands.DISTILL_CODE_NAMES),
        ],
        reads_dataset=True,
        takes_recipe_keywords=True,
    ),
    "optimize": Command(
        cli_commands.run_optimize,
        "Copy a model and add validated ONNX and int8 exports.",
        [_MODEL, _LABEL_TABLE, _OUT_MODEL, _LOAD_CODE],
        reads_dataset=True,
    ),
    "inspect-dataset": Command(
        cli_commands.run_inspect_dataset,
        "List a dataset's missing, silent, clipped and duplicate files, and its other problems.",
        [
            _LABEL_TABLE,
            Argument("--show", "Table to write.", default="problems", choices=cli_commands.INSPECTION_TABLES),
            _OUT_TABLE,
        ],
        reads_dataset=True,
    ),
    "evaluate-model": Command(
        cli_commands.run_evaluate_model,
        "Score a model on a label table.",
        [
            _MODEL,
            _LABEL_TABLE,
            _METRIC,
            Argument("--per-class", "Write the score of each class instead.", default="False", is_switch=True),
            _SKIP_BAD,
            _DEVICES,
            _LOAD_CODE,
        ],
        reads_dataset=True,
    ),
    "compare-models": Command(
        cli_commands.run_compare_models,
        "Rank models, with a confidence interval for each gap to the best.",
        [_MODELS, _SCORED_DATA, replace(_METRIC, default="the first model's"), _SKIP_BAD, _OUT_TABLE, _LOAD_CODE],
        reads_dataset=True,
    ),
    "write-report": Command(
        cli_commands.run_write_report,
        "Write an HTML report with spectrograms and audio.",
        [
            Argument("subjects", "A label table, or one or more model directories.", nargs="+"),
            Argument("--out", "HTML file to write.", metavar="FILE"),
            _SCORED_DATA,
            _SKIP_BAD,
            _LOAD_CODE,
        ],
        reads_dataset=True,
    ),
    "audit": Command(
        cli_commands.run_audit,
        "List the clips that are most likely to be mislabelled.",
        [_MODEL, _LABEL_TABLE, _OUT_TABLE],
        reads_dataset=True,
    ),
    "extract": Command(
        cli_commands.run_extract,
        "Write log-mel features to an .npz file.",
        [_AUDIO, Argument("--out", "The .npz file to write, with one array per id.", metavar="FILE"), _RECIPE],
        takes_recipe_keywords=True,
    ),
    "extract-embeddings": Command(
        cli_commands.run_extract_embeddings,
        "Write a table with one embedding per file or segment.",
        [
            _AUDIO,
            replace(_ENCODER, description=f"{_ENCODER.description} A model directory also works."),
            _OUT_TABLE,
            _SPLIT_SEGMENTS,
            _CACHE,
            _SKIP_BAD,
            _DEVICES,
            _LOAD_CODE,
        ],
    ),
    "adopt-encoder": Command(
        cli_commands.run_adopt_encoder,
        "Save an encoder's own class scores as a model, with no training.",
        [
            _ENCODER,
            Argument("--classes", "Class names of the model, in order.", metavar="NAME", nargs="+"),
            _OUT_MODEL,
            Argument(
                "--class-map",
                "JSON object that maps a class to the encoder's name for it, or to a list of names.",
                default="classes are matched by name",
                metavar="JSON",
                type=parse_value,
            ),
        ],
    ),
    "folds": Command(
        cli_commands.run_folds,
        "List the fold that train assigns to each clip of a label table.",
        [
            _LABEL_TABLE,
            Argument("--folds", "Number of folds.", default="5", metavar="COUNT", type=parse_value),
            Argument("--seed", "Seed of the assignment.", default="0", type=parse_value),
            _OUT_TABLE,
        ],
        reads_dataset=True,
    ),
    "score": Command(
        cli_commands.run_score,
        "Compute a metric from a label table and a table of scores.",
        [
            _LABEL_TABLE,
            replace(_SCORE_TABLE, name="predictions"),
            replace(_METRIC, default="lwlrap"),
        ],
    ),
    "score-events": Command(
        cli_commands.run_score_events, "Compute the segment F1 and the event F1 of detections.", _SCORE_EVENTS_ARGUMENTS
    ),
    "info": Command(cli_commands.run_info, "Validate a model directory and describe it.", [_MODEL]),
    "freesound": Command(
        cli_commands.run_freesound,
        "Train and blend the 27 members of Hong & Liu's Freesound 2019 submission.",
        [Argument("competition", "Directory with train_curated.csv, train_noisy.csv and their audio."), *_RUN_OPTIONS],
        takes_recipe_keywords=True,
    ),
    "sonyc-train": Command(
        cli_commands.run_sonyc_train,
        "Train on the train split of SONYC, and validate on its validate split.",
        [
            _ANNOTATIONS,
            _TAXONOMY,
            Argument("audio", "Directory or zip archive with the audio of both splits."),
            *_RUN_OPTIONS,
            _LEVEL,
            replace(_RECIPE, default="sonyc-vgg16"),
        ],
        takes_recipe_keywords=True,
    ),
    "sonyc-write": Command(
        cli_commands.run_sonyc_write,
        "Convert a table of scores to the SONYC challenge's prediction file.",
        [_SCORE_TABLE, _TAXONOMY, replace(_OUT_TABLE, default=None)],
    ),
    "sonyc-evaluate": Command(
        cli_commands.run_sonyc_evaluate,
        "Compute the SONYC challenge's metrics.",
        [Argument("predictions", "Prediction file, as sonyc-write writes it."), _ANNOTATIONS, _TAXONOMY, _LEVEL],
    ),
}
