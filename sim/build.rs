//! Compiles `layouts/`, the packet headers and the records of subnet management.

fn main() {
    mlx5_codegen::Build::new().directory("layouts").compile("layouts.rs");
}
