//! The facts about the live machine that no file holds.

use coreloom_abi::{CpuSet, Isa};

/// The widest vector instructions that this CPU runs.
pub(crate) fn isa() -> Isa {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            return Isa::Avx512;
        }
        if has!("avx2") && has!("fma") {
            return Isa::Avx2;
        }
    }
    if cfg!(target_arch = "aarch64") {
        Isa::Neon
    } else {
        Isa::Portable
    }
}

/// The mask of the process's first thread. The calling thread's may have been narrowed.
#[cfg(target_os = "linux")]
pub(crate) fn process_mask() -> Option<CpuSet> {
    // The call fails unless the buffer is as wide as the kernel's own masks.
    let bits = libc::c_ulong::BITS;
    let mut words: Vec<libc::c_ulong> = vec![0; ((CpuSet::MAX_ID + 1) / bits) as usize];
    let bytes = size_of_val(words.as_slice());
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of the buffer.
    let status =
        unsafe { libc::sched_getaffinity(libc::getpid(), bytes, words.as_mut_ptr().cast()) };
    let is_set = |id: &u32| words[(id / bits) as usize] >> (id % bits) & 1 == 1;
    let ids = (0..=CpuSet::MAX_ID).filter(is_set);
    (status == 0).then(|| ids.map(coreloom_abi::CpuId).collect())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn process_mask() -> Option<CpuSet> {
    None
}
