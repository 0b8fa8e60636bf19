//! Compiles `layouts/`, the packet headers.

fn main() {
    mlx5_codegen::Build::new().directory("layouts").compile("layouts.rs");
}
