//! Which of a host's GPUs this process may use, as far as that shows without loading a driver.

use std::path::PathBuf;

pub const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";

/// The GPUs' device files that this process may open. Slurm's cgroups forbid those of other tasks. `None` on a system
/// that has no such files.
#[cfg(target_os = "linux")]
pub fn device_files() -> Option<Vec<PathBuf>> {
    use rustix::fs::{Access, access};

    let numbered = |folder: &str, prefix: &'static str| {
        let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(move |path| {
            let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix(prefix));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        })
    };
    // The last is WSL's.
    let all = numbered("/dev", "nvidia").chain(numbered("/dev/dri", "renderD")).chain(["/dev/dxg".into()]);
    let mut allowed: Vec<_> = all.filter(|path| access(path, Access::READ_OK | Access::WRITE_OK).is_ok()).collect();
    allowed.sort();
    Some(allowed)
}

#[cfg(not(target_os = "linux"))]
pub fn device_files() -> Option<Vec<PathBuf>> {
    None
}

/// How many GPUs [`CUDA_LIST`] names, if it is set.
pub fn listed_for_cuda() -> Option<usize> {
    std::env::var(CUDA_LIST).ok().map(|list| count_listed(&list))
}

/// CUDA stops at the first entry that names no GPU, so `-1` hides them all.
fn count_listed(list: &str) -> usize {
    let names_a_gpu =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    list.split(',').map(str::trim).take_while(names_a_gpu).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cudas_list_ends_at_the_first_entry_that_names_no_gpu() {
        let counts = ["", "-1", "NoDevFiles", "3", "0, 1", "0,2,-1,1", "GPU-8932f937,MIG-1b2"].map(count_listed);
        assert_eq!(counts, [0, 0, 0, 1, 2, 2, 2]);
    }
}
