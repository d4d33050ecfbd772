//! Noticing that `mpirun` has bound this process to fewer cores than it could have.

/// Open MPI's and MPICH's variables for the ranks on this host, and for this one's number among them.
const LAUNCHERS: [[&str; 2]; 2] =
    [["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"], ["MPI_LOCALNRANKS", "MPI_LOCALRANKID"]];

/// A line of Linux's `/proc/PROCESS/status`.
fn status_field(process: &str, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

fn allowed_cores(process: &str) -> Option<usize> {
    let mask = status_field(process, "Cpus_allowed:")?;
    Some(mask.chars().filter_map(|digit| digit.to_digit(16)).map(|bits| bits.count_ones() as usize).sum())
}

/// The nearest ancestor that lacks the launcher's variable. A script in between is bound as we are.
fn launcher(variable: &str) -> Option<String> {
    let mut process = status_field("self", "PPid:")?;
    while memchr::memmem::find(&std::fs::read(format!("/proc/{process}/environ")).ok()?, variable.as_bytes()).is_some()
    {
        process = status_field(&process, "PPid:")?;
    }
    Some(process)
}

/// The cores of this process, and those that it would have as its share. `None` except in a host's first rank.
fn own_and_fair_cores([size, rank]: [&str; 2]) -> Option<(usize, usize)> {
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    number(rank).filter(|&rank| rank == 0)?;
    Some((allowed_cores("self")?, allowed_cores(&launcher(size)?)?.checked_div(number(size)?)?))
}

pub fn warn_of_idle_cores() {
    if let Some((own, fair)) = LAUNCHERS.into_iter().find_map(own_and_fair_cores)
        && own < fair
    {
        log::warn!(
            "mpirun has bound each rank to {}, though there are {fair} for each. Give mpirun --bind-to none",
            dawnwatch_core::progress::counted(own, "core")
        );
    }
}
