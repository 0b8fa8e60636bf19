//! Our declarations of rdma-core, written out as assertions for a C compiler.
//!
//! `tests/rdma-core/run` compiles them against the installed headers.

use std::fmt::Write;

use super::rdmacm;
use super::sys::{self, Structure};

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(target) = rust.strip_prefix("*mut") {
        return format!("{} *", c_type(target));
    } else if let Some(target) = rust.strip_prefix("*const") {
        return format!("const {} *", c_type(target));
    }
    match rust {
        "" => "void".into(),
        "bool" => rust.into(),
        "usize" => "size_t".into(),
        "isize" => "ssize_t".into(),
        "u8" | "u16" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        _ => rust.strip_prefix("c_").map_or_else(|| format!("struct {rust}"), String::from),
    }
}

fn assertions() -> Result<String, std::fmt::Error> {
    let mut c = String::from("#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n");
    let functions = [sys::FUNCTIONS, rdmacm::FUNCTIONS].concat();
    c += "#define HOLDS(...) _Static_assert(__VA_ARGS__, #__VA_ARGS__)\n";
    for Structure { name, size, extent, fields } in sys::STRUCTURES.iter().chain(rdmacm::STRUCTURES)
    {
        let relation = if extent.is_empty() { "==" } else { ">=" };
        writeln!(c, "HOLDS(sizeof(struct {name}) {relation} {size});")?;
        // Ours ends where C's has its `context`.
        let start = match *extent {
            "suffix" => format!("offsetof(struct {name}, context) - {size} + "),
            _ => String::new(),
        };
        for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            writeln!(c, "HOLDS(offsetof(struct {name}, {field}) == {start}{offset});")?;
            writeln!(c, "HOLDS(sizeof(((struct {name} *)0)->{field}) == {size});")?;
        }
    }
    for (name, value) in sys::CONSTANTS.iter().chain(rdmacm::CONSTANTS) {
        match *name {
            "MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED" => {
                writeln!(c, "#ifdef {name}\nHOLDS({name} == {value}u);\n#endif")
            }
            _ => writeln!(c, "HOLDS({name} == {value}u);"),
        }?;
    }
    for (name, result, arguments) in &functions {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let arguments = if arguments.is_empty() { c_type("") } else { arguments.join(", ") };
        let ours = format!("{} ({arguments})", c_type(result));
        writeln!(c, "HOLDS(__builtin_types_compatible_p(__typeof__({name}), {ours}));")?;
    }
    // Linking this shows that the libraries export them.
    let names = Vec::from_iter(functions.iter().map(|(name, ..)| *name));
    writeln!(c, "void *exported[] = {{{}}};\nint main(void) {{}}", names.join(", "))?;
    Ok(c)
}

#[test]
fn declarations_are_written_out_as_c() {
    let c = assertions().unwrap();
    assert!(c.contains("HOLDS(offsetof(struct mlx5dv_obj, pd.in) == 96);"));
    assert!(c.contains("__typeof__(ibv_get_device_list), struct ibv_device * * (int *))"));
    if let Some(path) = std::env::var_os("MLX5_DECLARATIONS") {
        std::fs::write(path, c).unwrap();
    }
}
