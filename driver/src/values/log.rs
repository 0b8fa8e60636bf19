//! Telling the program's log what no result can: leaks, fallbacks and refused commands.

/// `log!(warn, "format", arguments)` is an event of `tracing` at that level, with the target
/// `mlx5`. Without the feature `tracing` its arguments are checked, and never evaluated.
///
/// A leak is a `warn`, a fallback an `info`, and a refused command a `debug`.
macro_rules! log {
    ($level:ident, $($message:tt)+) => {{
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "mlx5", $($message)+);
        #[cfg(not(feature = "tracing"))]
        if false {
            _ = format_args!($($message)+);
        }
    }};
}

pub(crate) use log;
