//! SIGKILL at random moments. `DAWNWATCH_TEST_KILLS` sets how many.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};

use crate::support::*;
use crate::watching::WAYS;

const LAST_STEP: u64 = 72;

#[test]
fn kills_change_no_weight_and_cost_no_row() {
    let wanted = std::env::var("DAWNWATCH_TEST_KILLS").map_or(30, |count| count.parse().unwrap());
    let scratch = Scratch::new();
    let train = format!(
        "{TRAIN} --train_steps {LAST_STEP} --train_epochs 12 --save_checkpoints_steps 2 --keep_checkpoint_max 2"
    );
    let began = Instant::now();
    scratch.run(&format!("{train} --mode train_and_eval --model_dir straight")).ends(0);
    // Several kills to a run, on a machine of any speed.
    let longest_life = began.elapsed().as_secs_f64() / 5.0;
    assert_eq!(scratch.column("straight/results.tsv", 0).len() as u64, LAST_STEP / 2);

    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(3);
    let mut kills = 0;
    for way in WAYS.iter().cycle() {
        // Notifications cannot tell of a directory that is not there yet.
        scratch.write("run/.keep", "");
        let commands = [train.clone(), format!("{EVALUATE} {way}")];
        let mut processes = commands.each_ref().map(|command| scratch.start(command));
        while processes.iter_mut().any(Process::is_running) {
            std::thread::sleep(Duration::from_secs_f64(random.random_range(0.0..longest_life)));
            let victim = random.random_range(0..2);
            if processes[victim].is_running() {
                processes[victim].signal(rustix::process::Signal::KILL);
                let status = processes[victim].wait();
                assert!(status.is_none_or(|status| status == 0), "{}", processes[victim].log());
                kills += usize::from(status.is_none());
                processes[victim] = scratch.start(&commands[victim]);
            }
        }
        for process in &mut processes {
            process.ends(0);
        }
        assert!(scratch.weights("run", LAST_STEP) == scratch.weights("straight", LAST_STEP));
        assert_eq!(scratch.accuracies("run/results.tsv"), scratch.accuracies("straight/results.tsv"));
        assert_eq!(scratch.names("run", "kept"), [""; 0]);
        for kept in ["best", "final"] {
            let [ours, straight] =
                ["run", "straight"].map(|run| scratch.json(&format!("{run}/export/{kept}/metrics.json")));
            assert_eq!([&ours["step"], &ours["loss"]], [&straight["step"], &straight["loss"]]);
            let [ours, straight] =
                ["run", "straight"].map(|run| scratch.tensors(&format!("{run}/export/{kept}/model.safetensors")));
            assert!(ours == straight);
        }
        scratch.remove("run");
        if kills >= wanted {
            break;
        }
    }
    println!("{kills} kills");
}
