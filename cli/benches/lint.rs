//! Times `mlx5 prm lint` on the header that `MLX5_IFC_HEADER` names, beside the C compiler reading it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const RUNS: usize = 11;

/// The median wall time of the whole process, which must end with one of `statuses`.
fn median(command: &mut Command, statuses: &[i32]) -> Duration {
    let mut times = [(); RUNS].map(|()| {
        let start = Instant::now();
        let status = command.stdout(Stdio::null()).status().expect("the program starts");
        assert!(
            status.code().is_some_and(|code| statuses.contains(&code)),
            "{command:?}: {status}"
        );
        start.elapsed()
    });
    times.sort();
    times[RUNS / 2]
}

fn main() {
    let header =
        std::env::var_os("MLX5_IFC_HEADER").expect("set MLX5_IFC_HEADER to Linux's mlx5_ifc.h");
    let lint = median(
        Command::new(env!("CARGO_BIN_EXE_mlx5")).args(["prm", "lint"]).arg(&header),
        &[0, 1],
    );
    let macros = ["-Du8=char", "-DBIT(n)=0", "-DBIT_ULL(n)=0", "-DDECLARE_FLEX_ARRAY(t,n)=t n[0]"];
    let compiler =
        median(Command::new("cc").args(["-w", "-fsyntax-only"]).args(macros).arg(&header), &[0]);
    println!("mlx5 prm lint     {lint:.1?}\ncc -fsyntax-only  {compiler:.1?}");
    println!("ratio             {:.1}", lint.div_duration_f64(compiler));
}
