//! Which ranks of a host have to divide its GPUs. Slurm or a wrapper script may have given each its own already.

use dawnwatch_core::config::{GpuSharing, Share};
use xxhash_rust::xxh3::xxh3_64;

use super::visibility::{CUDA_LIST, device_files};

/// `gather` takes a number of this rank's, and gives that of each rank on the host. This rank's is at `index`.
pub fn gpu_sharing(index: usize, mut gather: impl FnMut(u64) -> Vec<u64>) -> GpuSharing {
    let mut gather_hashes = |text: String| gather(xxh3_64(text.as_bytes()));
    let files = gather_hashes(format!("{:?}", device_files()));
    // Only CUDA follows this.
    let cuda_lists = gather_hashes(format!("{:?}", std::env::var_os(CUDA_LIST)));
    let both: Vec<_> = files.iter().zip(cuda_lists).collect();
    GpuSharing { wgpu: Share::among_equals(&files, index), cuda: Share::among_equals(&both, index) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_processes_that_see_the_same_gpus_divide_them() {
        let of_the_last = |device_files: [u64; 4], cuda_lists: [u64; 4]| {
            let mut gathered = [device_files, cuda_lists].into_iter();
            let GpuSharing { wgpu, cuda } = gpu_sharing(3, |_| gathered.next().unwrap().to_vec());
            [wgpu, cuda].map(|share| (share.index, share.count))
        };
        assert_eq!(of_the_last([7; 4], [7; 4]), [(3, 4); 2]);
        // In a cgroup, each task's list counts from 0.
        assert_eq!(of_the_last([1, 2, 3, 4], [7; 4]), [(0, 1); 2]);
        assert_eq!(of_the_last([1, 1, 2, 2], [7; 4]), [(1, 2); 2]);
        assert_eq!(of_the_last([7; 4], [1, 2, 3, 4]), [(3, 4), (0, 1)]);
    }
}
