"""What a call of a library does, by the name of what is called. Any other call may change all that it is given."""

import re


def one_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


TRAINING = one_of("backward|fit|fit_generator|fit_one_cycle|fine_tune|train_on_batch|apply_gradients")
# These write where the guard cannot see, or wait for a person, or are a script's data.
WORK = one_of(
    r"(im)?(save|write)(?!_hyperparameters|_for_backward)\w*|sink_\w+|to_(parquet|feather|hdf|netcdf)|export",
    "VideoWriter|TFRecordWriter|ParquetWriter",
    "(im)?show|waitKey|input|DataLoader|load_dataset",
)
PARSING = re.compile(r"parse_(known_)?(intermixed_)?args\w*")

# These are run even if the network does not name their result.
SEEDING = one_of(r"\w*seed\w*")
SETTING_UP = one_of(r"_?(set|use|enable|disable|register|patch)(_\w+)?|filterwarnings|simplefilter|add_safe_globals")
FINDING_FILES = one_of(r"sys\.path\.\w+|os\.environ\.(update|setdefault|pop)|(os\.)?(chdir|putenv)|.*addsitedir")
LOADING = one_of("import_module|load_dotenv|load_library")
# Parts of libraries that say where and how fast a network runs.
SWITCHES = one_of("environ|backends|cudnn|rcParams|path|stdout|stderr")

# These give a value that cannot be changed,
CONSTANT = one_of(r"len|int|float|str|bool|round|range|device|Path|join|dirname|abspath|expanduser|getenv|is_\w+")
# and these give settings, which hold no layer.
SETTINGS = one_of(r"dict|list|tuple|sorted|listdir|(Simple)?Namespace|parse_args|safe_load|\w*Config")
# These change nothing of a network but its weights, which a checkpoint replaces. Their results lead to no layer.
READING = one_of(
    CONSTANT.pattern,
    "p?print|repr|format|isinstance|issubclass|hasattr|super|sum|any|all|item|numel|size|tolist|deepcopy|dumps?",
    r"(named_)?parameters|(load_)?state_dict|(load|get|set)_weights|zero_grad|count_params|summary|add_graph",
    r"forward|predict\w*|evaluate|test|validate|(\w+_)?(optimizer|scheduler)(_v2)?",
)
READING_LIBRARIES = one_of("plt|logger|logging|wandb|mlflow|optim|optimizers|lr_scheduler")
READING_ATTRIBUTES = one_of("grad|shape|dtype|device|param_groups")
# These change no more than its mode or its device, but their results may lead to its layers.
LOOKING = one_of(
    "cuda|cpu|to|eval|train|requires_grad_|compile|script|trace|Trainer|(named_)?(modules|children)|get_submodule",
    "get_layer|get|items|keys|values|getattr|vars|type|list|tuple|dict|enumerate|zip|reversed|sorted|iter|next|tqdm",
)
# These change what they are called on.
CHANGING = one_of(r"append|extend|insert|pop|remove|clear|setdefault|add_module|set_submodule|register_\w+|__setattr__")
