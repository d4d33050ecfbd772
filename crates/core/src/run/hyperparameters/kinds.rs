//! What a setting is, by its name and its value. A doubtful one is hidden, and so still keeps two recipes apart.

use std::sync::LazyLock;

use regex::Regex;

const MAX_KEY_BYTES: usize = 80;
const MAX_SHOWN_BYTES: usize = 48;

#[derive(Debug, PartialEq)]
pub enum Kind {
    Plain,
    /// Or a fold.
    Seed,
    /// It may only name the run, as `name` often does. It is `true` if it may be shown.
    Label(bool),
    /// It may be a path.
    Hidden,
    /// A secret, or something that does not bear on what is learnt.
    Unwanted,
}

macro_rules! pattern {
    ($name:ident, $($part:literal),+) => {
        static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new(concat!($($part),+)).expect("a valid pattern"));
    };
}

pattern!(PASSWORD, "passw|passphrase|secret|credential|(^|[_.])(pwd|pass|pw|pin)$");
// Networks have class tokens, and data sets have keys.
pattern!(
    TOKEN,
    "token$|(^|[_.])(auth|authorization|bearer|cookie|dsn|webhook|api|sas)($|[_.])|apikey|(^|[_.])key(_id)?$"
);
pattern!(DATA_KEY, "(input|target|label|image|img|metric)_key$");
pattern!(SEED, "^([a-z]+_)*seeds?(_everything|_value|_id)?$|^random_state$");
pattern!(
    FOLD,
    "^((val|valid|validation|test|cv|data|current)_)?(fold(_?(id|idx|index|no|num|number))?|k?fold_(id|idx|index)|split(_(id|idx|index))?)$"
);
pattern!(
    OUTPUT,
    "^(o|out|output|outputs|save|savepath|results?|exp|experiment|expname|run|job|project|entity|notes?",
    "|comment|desc|description|timestamp|date)$",
    "|^(out|outputs?|save|saving|work|logs?|logging|results?|runs?|exp|experiment|job|trial|checkpoints?|ckpts?|cache|tmp",
    "|default_root|artifacts?|snapshots?|weights_save)_?(dir|directory|folder|root|name|id|tag|prefix|to)$",
    "|^(out|outputs?|save|logs?|results?|save_model|model_save)_?(path|file)$|^model_save_dir$|^project_name$"
);
pattern!(
    HOUSEKEEPING,
    "^(resume(_from(_checkpoint)?)?|auto_resume|start_epoch|(local_|node_|machine_|global_)rank|device|device_ids?|gpu",
    "|gpu_?ids?|cuda_visible_devices|j|([a-z]+_)*workers|verbose|quiet|(main_process_|master_)?(port|addr|ip)|dist_url",
    "|rdzv_[a-z]+|host|hostname|user|username|(log|logging|print)_(interval|freq|steps|every|level|every_n_steps)",
    "|checkpoint_hist|save_total_limit|report_to|disable_tqdm|overwrite_output_dir|distributed_state)$"
);
pattern!(
    TRACKING,
    r"(^|[_.])(wandb|mlflow|comet|neptune|clearml|trackio|tensorboard|logger|hydra)($|[_.])|hub_(model_id|strategy|private_repo|always_push|revision)|push_to_hub"
);
pattern!(
    PLACE,
    r"(dir|path|file|folder|root|url|uri|csv|checkpoint|ckpt|config|cfg)s?$|^(data|class_map|arg\d+|[kpt])$"
);
pattern!(LABEL, "^(name|version|group|tags?|suffix|trial|trial_(id|number)|model_dir|model_path|exp_num|rep|repeat)$");
pattern!(SEED_VALUE, r"(?i)^(seed|fold|split)?[-_]?-?\d+$");
// Within a list of words, such as further arguments.
pattern!(SECRET_WORDS, r"(?i)(passw|secret|credential|token|key|auth|sig)[a-z_]*[,=: ]");
pattern!(WORDS, r"^[\p{Alphabetic}\d_+\-.,:=()\[\] ]*$");
pattern!(
    FILE_NAME,
    r"(?i)\.(csv|tsv|txt|json|jsonl|ya?ml|toml|ini|cfg|py|pt|pth|ckpt|bin|pkl|npy|npz|h5|keras|onnx|safetensors|parquet",
    r"|tar|gz|zip|db|log|com|net|org|io|local|internal)\b|^\.{1,2}$|\d+\.\d+\.\d+\.\d+"
);
pattern!(RANDOM_TEXT, r"[[:alnum:]]{20}|^(hf_|sk-|ghp_|xox.-|glpat-|AKIA)|[[:xdigit:]]{8}-[[:xdigit:]]{4}-");
pattern!(NUMBERED, r"(?i)(seed|fold)[-_=]?(\d{1,10})");
pattern!(CAPITAL, "([a-z0-9])([A-Z])");

fn is_number_or_switch(value: &str) -> bool {
    let is_one = |word: &str| word.parse::<f64>().is_ok() || ["true", "false", "none"].contains(&&*word.to_lowercase());
    value.split(',').all(is_one)
}

fn is_key_printable(key: &str) -> bool {
    key.len() <= MAX_KEY_BYTES && WORDS.is_match(key) && !RANDOM_TEXT.is_match(&key.replace(char::is_uppercase, "_"))
}

/// A table's keys may be paths too.
pub fn shown_key(key: &str) -> &str {
    if is_key_printable(key) { key } else { "other" }
}

pub fn is_secret(key: &str, value: &str) -> bool {
    let key = plain(key);
    PASSWORD.is_match(&key) || (TOKEN.is_match(&key) && !DATA_KEY.is_match(&key) && !is_number_or_switch(value))
}

/// `Trainer.maxEpochs` as `trainer.max_epochs`.
fn plain(key: &str) -> String {
    CAPITAL.replace_all(key, "${1}_${2}").to_lowercase().replace('-', "_")
}

pub fn of(key: &str, value: &str) -> Kind {
    let whole = plain(key);
    let (table, last) = whole.rsplit_once('.').unwrap_or(("", &whole));
    // `lora.rank` and `model.name` are settings.
    let is_of_model = ["model", "lora", "peft", "backbone", "net", "optim", "sched", "loss", "data", "aug"]
        .iter()
        .any(|word| table.contains(word));
    let is_incidental = (OUTPUT.is_match(last) || HOUSEKEEPING.is_match(last)) && !is_of_model;
    let is_run_name = last == "name" && ["run", "exp", "experiment", "job"].contains(&table);
    let is_internal = last.starts_with('_') && last != "_target_";
    if is_secret(key, value) || is_incidental || is_run_name || is_internal || TRACKING.is_match(&whole) {
        return Kind::Unwanted;
    }
    if !is_key_printable(key) {
        return Kind::Hidden;
    }
    if (SEED.is_match(last) || FOLD.is_match(last)) && SEED_VALUE.is_match(value) {
        return Kind::Seed;
    }
    let is_name = WORDS.is_match(value) && !FILE_NAME.is_match(value) && !PLACE.is_match(last);
    let is_plain = value.len() <= MAX_SHOWN_BYTES
        && (is_number_or_switch(value) || (is_name && !RANDOM_TEXT.is_match(value) && !SECRET_WORDS.is_match(value)));
    match is_plain {
        _ if LABEL.is_match(last) && !is_of_model => Kind::Label(is_plain),
        true => Kind::Plain,
        false => Kind::Hidden,
    }
}

/// Whether a value with a slash is, by its form and its key, a model on a hub such as `google/vit-base`.
pub fn is_hub_model(key: &str, value: &str) -> bool {
    pattern!(KEY, "(^|[_.])(model|model_name|model_name_or_path|model_id|backbone|arch|encoder)$");
    pattern!(NAME, r"^[[:alnum:]][\w-]*/[\w.-]{1,60}$");
    KEY.is_match(&plain(key)) && NAME.is_match(value) && !FILE_NAME.is_match(value)
}

/// `folds/fold_3.csv` gives `folds/fold.csv`, and 3 as its fold.
pub fn without_seeds(value: &str) -> (String, Vec<(String, String)>) {
    let seeds = NUMBERED.captures_iter(value).map(|found| (found[1].to_lowercase(), found[2].to_owned())).collect();
    (NUMBERED.replace_all(value, "$1").into_owned(), seeds)
}

/// To six digits, so that `1e-3`, `0.001` and an f32 of it are one value.
pub fn short_number(number: f64) -> String {
    let rounded: f64 = format!("{number:.5e}").parse().unwrap_or(number);
    match rounded.abs() {
        _ if number.fract() == 0.0 && number.abs() < 1e15 => number.to_string(),
        1e-4..1e15 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}
