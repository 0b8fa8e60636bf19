//! Our declarations, written out as assertions that `tests/rdma-core/run` has gcc compile.

use std::fmt::{self, Write};

use crate::abi;
use crate::abi::spelling::{Field, Function, Structure};

const HEADERS: &[&str] = &["infiniband/mlx5dv.h", "rdma/rdma_verbs.h"];

const STRUCTURES: &[&[Structure]] = &[
    abi::device::STRUCTURES,
    abi::memory::STRUCTURES,
    abi::queues::STRUCTURES,
    abi::tables::STRUCTURES,
    abi::vendor::STRUCTURES,
    crate::cm::abi::STRUCTURES,
];

const CONSTANTS: &[&[(&str, i128)]] =
    &[abi::constants::CONSTANTS, abi::vendor::CONSTANTS, crate::cm::abi::CONSTANTS];

/// The names and types of functions in a module, each with a `_` for each argument.
macro_rules! functions {
    ($abi:literal in $module:ident: $($name:ident($($argument:tt),*))*) => {
        vec![$((stringify!($name), type_of(crate::$module::$name as unsafe extern $abi fn($($argument),*) -> _)),)*]
    };
}

fn type_of<F: Function>(_: F) -> String {
    F::in_c()
}

/// The exports that the installed headers declare.
fn functions() -> Vec<(&'static str, String)> {
    let mut all = functions! { "C" in exports:
        ibv_import_dm(_, _) ibv_unimport_dm(_) ibv_query_device(_, _) ibv_query_port(_, _, _)
        ibv_query_gid(_, _, _, _) _ibv_query_gid_ex(_, _, _, _, _, _) _ibv_query_gid_table(_, _, _, _, _)
        ibv_query_pkey(_, _, _, _) ibv_get_pkey_index(_, _, _) ibv_ack_async_event(_) ibv_alloc_pd(_)
        ibv_dealloc_pd(_) ibv_reg_mr(_, _, _, _) ibv_reg_mr_iova(_, _, _, _, _)
        ibv_reg_mr_iova2(_, _, _, _, _) ibv_reg_dmabuf_mr(_, _, _, _, _, _) ibv_rereg_mr(_, _, _, _, _, _)
        ibv_dereg_mr(_) ibv_import_pd(_, _) ibv_unimport_pd(_) ibv_import_mr(_, _)
        ibv_unimport_mr(_) ibv_fork_init() ibv_is_fork_initialized() ibv_create_ah(_, _)
        ibv_init_ah_from_wc(_, _, _, _, _) ibv_create_ah_from_wc(_, _, _, _) ibv_destroy_ah(_)
        ibv_resolve_eth_l2_from_gid(_, _, _, _) ibv_node_type_str(_) ibv_port_state_str(_)
        ibv_event_type_str(_) ibv_wc_status_str(_) ibv_rate_to_mbps(_) ibv_rate_to_mult(_)
        mbps_to_ibv_rate(_) mult_to_ibv_rate(_) ibv_get_device_list(_) ibv_free_device_list(_)
        ibv_get_device_name(_) ibv_get_device_index(_) ibv_get_device_guid(_) ibv_open_device(_)
        ibv_import_device(_) ibv_close_device(_) ibv_create_comp_channel(_)
        ibv_destroy_comp_channel(_) ibv_ack_cq_events(_, _) ibv_create_cq(_, _, _, _, _)
        ibv_resize_cq(_, _) ibv_destroy_cq(_) ibv_create_srq(_, _) ibv_modify_srq(_, _, _)
        ibv_query_srq(_, _) ibv_destroy_srq(_) ibv_create_qp(_, _) ibv_qp_to_qp_ex(_)
        ibv_modify_qp(_, _, _) ibv_query_qp(_, _, _, _) ibv_query_qp_data_in_order(_, _, _)
        ibv_destroy_qp(_) ibv_attach_mcast(_, _, _) ibv_detach_mcast(_, _, _) mlx5dv_is_supported(_)
        mlx5dv_query_device(_, _) mlx5dv_init_obj(_, _)
    };
    all.extend(functions! { "C-unwind" in exports:
        ibv_get_async_event(_, _) ibv_get_cq_event(_, _, _)
    });
    all
}

fn assertions() -> Result<String, fmt::Error> {
    let mut c = String::from_iter(HEADERS.iter().map(|header| format!("#include <{header}>\n")));
    c += "#define HOLDS(...) _Static_assert(__VA_ARGS__, #__VA_ARGS__)\n";
    c += "#define IS(value, ...) __builtin_types_compatible_p(__typeof__(value), __VA_ARGS__)\n";
    for Structure { name, size, is_prefix, fields } in STRUCTURES.iter().copied().flatten() {
        let (of, relation) = (name(), if *is_prefix { ">=" } else { "==" });
        writeln!(c, "HOLDS(sizeof({of}) {relation} {size});")?;
        for Field { name, offset, size, function } in fields.iter().filter(|it| !it.name.is_empty())
        {
            writeln!(c, "HOLDS(offsetof({of}, {name}) == {offset});")?;
            writeln!(c, "HOLDS(sizeof((({of} *)0)->{name}) == {size});")?;
            if let Some(function) = function() {
                writeln!(c, "HOLDS(IS(*(({of} *)0)->{name}, {function}));")?;
            }
        }
    }
    for (name, value) in CONSTANTS.iter().copied().flatten() {
        writeln!(c, "HOLDS({name} == {value});")?;
    }
    for (name, function) in functions().into_iter().chain(crate::cm::declared::functions()) {
        // The kernel's 64-bit types are `long long`, which gcc tells from `long`.
        let function = match name {
            "ibv_get_device_guid" => function.replace("uint64_t", "__be64"),
            _ => function,
        };
        writeln!(c, "HOLDS(IS({name}, {function}));")?;
    }
    Ok(c)
}

#[test]
fn declarations_are_written_out_as_c() {
    let c = assertions().unwrap();
    assert!(c.contains("HOLDS(offsetof(struct ibv_wc, qp_num) == 28);"));
    assert!(c.contains("->poll_cq, int (struct ibv_cq *, int, struct ibv_wc *)));"));
    if let Some(path) = std::env::var_os("MLX5_DECLARATIONS") {
        std::fs::write(path, c).unwrap();
    }
}
