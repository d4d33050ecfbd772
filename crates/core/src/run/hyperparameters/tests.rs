use serde_json::json;

use super::*;

fn of_line(line: &str) -> Hyperparameters {
    Hyperparameters::of_command(&Vec::from_iter(line.split(' ').map(String::from)))
}

fn listed(settings: &Settings) -> String {
    Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
}

#[test]
fn a_command_line_is_read_in_each_usual_form() {
    for (line, shown, seeds) in [
        ("python train.py --lr 1e-3 --weight-decay=0.00005 --amp", "amp=true lr=0.001 weight_decay=5e-5", ""),
        ("python -u t.py -a resnet18 --betas 0.9 0.99 --shift -2", "a=resnet18 betas=0.9,0.99 shift=-2 u=true", ""),
        (
            "python t.py model.name=vit +optim.lr=3e-4 seed=7 data.fold=2",
            "model.name=vit optim.lr=0.0003",
            "data.fold=2 seed=7",
        ),
        (
            "python t.py --opts SOLVER.LR 0.1 SEED 4 --model google/vit-base",
            "SOLVER.LR=0.1 model=google/vit-base",
            "SEED=4",
        ),
        (
            "python t.py --rank 4 --token_mixer pool --hub_model resnet18 --fold fold1",
            "hub_model=resnet18 rank=4 token_mixer=pool",
            "fold=fold1",
        ),
        ("torchrun --master-port 29501 t.py --manualSeed 3 --n_folds 5", "n_folds=5", "manualSeed=3"),
        ("env CUDA_VISIBLE_DEVICES=1 LR=0.1 python t.py --csv splits/fold_3.csv", "LR=0.1", "fold=3"),
        (
            "python t.py --lora_rank 8 --class_token true --output_stride 8",
            "class_token=true lora_rank=8 output_stride=8",
            "",
        ),
    ] {
        let found = of_line(line);
        assert_eq!([listed(&found.shown), listed(&found.seeds)], [shown, seeds], "{line}");
    }
}

#[test]
fn where_a_run_writes_is_no_part_of_its_recipe_but_what_it_reads_is() {
    let recipe = |line: &str| {
        let found = of_line(&format!("python t.py --lr 0.1 {line}"));
        (found.shown, found.hidden)
    };
    for incidental in ["--output-dir runs/a", "--name a", "--gpu 1 -j 8", "--wandb_run_name a", "hydra.run.dir=a"] {
        assert_eq!(recipe(incidental), recipe("--seed 1"), "{incidental}");
    }
    assert_ne!(recipe("--init /m/a.pt"), recipe("--init /m/b.pt"));
    assert_eq!(recipe("--csv s/fold0.csv"), recipe("--csv s/fold1.csv"));
}

#[test]
fn no_path_and_no_secret_is_kept() {
    let line = "python /home/ann/t.py annsdata --data_dir annsdata --init ann.pth --from C:\\ann --password 1234 \
                --hf-token ann --apiKey=ann --db postgres://u:ann@host/db --to ann@x.org --id hf_ann --auth -ann=1 \
                --x 0123456789abcdefann0123456789 -p ann WANDB_API_KEY=ann --api ann --opts db.password ann";
    let record = json!({"hub_token": "ann", "files": {"/home/ann": 1}, "more": [{"secret": "ann"}], "root": "ann", "args": ["--password", "ann"], "env": ["WANDB_API_KEY=ann"]});
    for found in [of_line(line), Hyperparameters::of_json(&record)] {
        let stored = json!(found).to_string();
        assert!(!stored.contains("ann") && !stored.contains("1234\""), "{stored}");
    }
}

#[test]
fn a_file_of_settings_counts_by_its_content() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, third] = ["lr: 1\nseed: 1\n", "lr: 1\nseed: 2\n", "lr: 2\nseed: 1\n"].map(|content| {
        let file = folder.path().join("config.yaml");
        std::fs::write(&file, content).unwrap();
        of_line(&format!("python t.py --config {}", file.display()))
    });
    assert!(first.hidden == second.hidden && first.hidden != third.hidden);
    assert_eq!(listed(&second.seeds), "seed=2");
}
