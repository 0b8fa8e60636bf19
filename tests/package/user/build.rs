fn main() {
    mlx5_codegen::Build::new().builtin(mlx5_prm::SOURCES).directory("layouts").compile("own.rs");
}
