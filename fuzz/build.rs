//! Compiles the model's packet headers, from which `model_datagrams` builds its packets.

fn main() {
    mlx5_codegen::Build::new().directory("../sim/layouts").compile("headers.rs");
}
