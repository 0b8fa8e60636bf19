//! What the process has used.

#![allow(unsafe_code)]

use std::time::Duration;

use super::Result;

/// The time for which all its threads have run. Other programs hardly affect it.
pub(crate) fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The CPU seconds that `work` takes.
pub(crate) fn timed(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = cpu_time();
    work().map(|()| (cpu_time() - start).as_secs_f64())
}

/// Its resident memory in KiB, but for the program's code.
pub(crate) fn resident() -> Result<u64> {
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = totals.lines().find_map(|line| line.strip_prefix("Anonymous:"));
    Ok(line.ok_or("the kernel reports no memory")?.trim_end_matches("kB").trim().parse()?)
}

/// The KiB that it has allocated and not freed.
pub(crate) fn heap() -> usize {
    // SAFETY: the call has no preconditions.
    let usage = unsafe { libc::mallinfo2() };
    (usage.uordblks + usage.hblkhd) / 1024
}
