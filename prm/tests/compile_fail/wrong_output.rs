use mlx5_prm::{Command, CreateCqOut, CreateQpIn};

fn execute<C: Command>(_: &C) -> C::Output {
    C::Output::default()
}

fn main() {
    let _: CreateCqOut = execute(&CreateQpIn::new());
}
