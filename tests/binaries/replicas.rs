//! Training on several devices and ranks. `tests/outside/test_replicas.py` checks their step against PyTorch.

use crate::support::*;

/// What each replica says that it ends with.
fn checksums(log: &str) -> Vec<String> {
    let lists = log.lines().filter_map(|line| line.split_once("last weights: "));
    lists.flat_map(|(_, list)| list.split(", ")).map(str::to_owned).collect()
}

#[test]
fn replicas_end_equal_and_resume_in_any_number() {
    let scratch = Scratch::new();
    // Eight images do not divide by three.
    let log = scratch.run(&format!("{TRAIN} --cpu_replicas 3 --model_dir straight")).ends(0).says("3 replicas").log();
    let found = checksums(&log);
    assert!(found.len() == 3 && found.iter().all(|one| *one == found[0]) && !log.contains("drifted"), "{log}");
    scratch.run(&format!("{TRAIN} --cpu_replicas 3 --train_steps 14")).ends(0);
    scratch.run(&format!("{TRAIN} --cpu_replicas 3")).ends(0);
    assert!(scratch.weights("run", 18) == scratch.weights("straight", 18));
    scratch.run(&format!("{TRAIN} --cpu_replicas 2 --train_epochs 4")).ends(0).says("resuming from step 18");
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let scratch = Scratch::new();
    for (flags, status, cause) in [
        ("--cpu_replicas 5", 1, "raise --train_batch_size to 10"),
        ("--cpu_replicas 2 --distribution_strategy off", 2, "one device"),
        ("--num_gpus 1", 2, "both the CPU and a GPU"),
        ("--device auto --num_gpus 64", 1, "--num_gpus is 64, but"),
    ] {
        scratch.run(&format!("{TRAIN} {flags}")).ends(status).says(cause);
    }
    scratch.run(&format!("{TRAIN} --device auto --num_gpus 0")).ends(0).says("on the CPU");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_does_not_train_once_for_each_rank() {
    let scratch = Scratch::new();
    for launcher in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        scratch.run(&format!("env {launcher}=4 {TRAIN}")).ends(1).says("--features mpi");
    }
    assert!(!scratch.has("run"));
    scratch.run(&format!("env OMPI_COMM_WORLD_SIZE=4 {TRAIN} --distribution_strategy off")).ends(0);
    scratch.run(&format!("env SLURM_NTASKS=4 {TRAIN}")).ends(0);
}

#[cfg(feature = "mpi")]
mod mpi {
    use rustix::process::Signal;

    use super::*;

    /// On three layers, which an unoptimised build can train too.
    fn tiny() -> (Scratch, String) {
        let scratch = Scratch::new();
        scratch.write("tiny.safetensors", crate::other_trainers::plain());
        (scratch, format!("{TRAIN} --init_checkpoint tiny.safetensors"))
    }

    #[test]
    #[ignore = "needs Open MPI's mpirun, and two cores"]
    fn a_rank_that_is_bound_to_less_than_its_share_is_told_the_remedy() {
        let (scratch, train) = tiny();
        let log = |binding: &str| {
            let mpirun = MPIRUN.replace("--bind-to none", binding);
            scratch.run(&format!("{mpirun} -n 1 {train} --phases 0:8 --train_steps 1")).ends(0).log()
        };
        assert!(log("--bind-to hwthread").contains("bound each rank to 1 core"));
        assert!(!log("--bind-to none").contains("bound each rank"));
    }

    #[test]
    #[ignore = "needs Open MPI's mpirun"]
    fn ranks_end_equal_and_give_what_one_process_does() {
        let (scratch, train) = tiny();
        let alone = checksums(&scratch.run(&format!("{train} --cpu_replicas 2 --model_dir alone")).ends(0).log());
        let mut job = scratch.run(&format!("{MPIRUN} -n 2 {train} --threads 1 --mode train_and_eval"));
        assert_eq!(checksums(&job.ends(0).log()), alone);
        assert!(scratch.weights("run", 18) == scratch.weights("alone", 18));
        assert_eq!((job.output(), job.log().matches("starting a run").count()), (scratch.text("run/results.tsv"), 1));
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    }

    #[test]
    #[ignore = "needs Open MPI's mpirun"]
    fn rank_0_alone_needs_the_model_directory() {
        let (scratch, train) = tiny();
        let each = format!("{train} --cpu_replicas 2");
        let found =
            checksums(&scratch.run(&format!("{MPIRUN} -n 1 {each} : -n 1 {each} --model_dir other")).ends(0).log());
        assert!(found.len() == 4 && found.iter().all(|one| *one == found[0]) && !scratch.has("other"));
    }

    #[test]
    #[ignore = "needs Open MPI's mpirun"]
    fn a_killed_job_resumes_on_another_number_of_ranks() {
        let (scratch, train) = tiny();
        let train = format!("{train} --threads 1 --train_epochs 100000");
        // The shell leaves each rank's process id behind.
        let rank = |name: &str| format!("-n 1 sh -c 'echo $$ > {name}; exec {train}'");
        for (ranks, signal) in [(2, Signal::KILL), (3, Signal::TERM)] {
            let ranks: Vec<_> = (0..ranks).map(|number| rank(&format!("rank{number}"))).collect();
            let mut job = scratch.start(&format!("{MPIRUN} {}", ranks.join(" : ")));
            job.says("saved model.ckpt");
            send(scratch.text("rank1").trim().parse().unwrap(), signal);
            assert_ne!(job.wait(), Some(0));
            if signal == Signal::TERM {
                job.says("resuming from step").says("stopped after saving");
            }
        }
        let last = scratch.steps("run").pop().unwrap().max(12) + 2;
        scratch.run(&format!("{train} --train_steps {last}")).ends(0).says("resuming from step");
    }

    #[test]
    #[ignore = "needs Open MPI's mpirun"]
    fn a_rank_that_fails_or_differs_ends_the_job() {
        let (scratch, train) = tiny();
        for (flags, cause) in [("--data_dir none", "none does not exist"), ("--seed 5", "rank 1 differs from rank 0")] {
            scratch.run(&format!("{MPIRUN} -n 1 {train} : -n 1 {train} {flags}")).ends(1).says(cause);
        }
    }
}
