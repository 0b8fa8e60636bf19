//! Printing rows of the form that `peer_bench --json` has.

use serde_json::{Value, json};

fn names(row: &Value) -> [&str; 2] {
    ["workload", "impl"].map(|key| row[key].as_str().unwrap())
}

pub(crate) fn json(rows: &[Value]) {
    let library = concat!("mlx5 ", env!("CARGO_PKG_VERSION"));
    println!("{:#}", json!({ "library": library, "doorbell": "bf", "results": rows }));
}

pub(crate) fn table(rows: &[Value]) {
    println!("{:<17}{:<12}   instr      ns  sfence  lfence  locked", "workload", "impl");
    for row in rows {
        let [name, implementation] = names(row);
        let figures = ["instructions", "ns", "sfence", "lfence", "locked"]
            .map(|key| format!("{:8.2}", row[key].as_f64().unwrap()));
        println!("{name:<17}{implementation:<12}{}", figures.concat());
    }
}

/// Only the instructions, for `tests/peer/run counts`.
pub(crate) fn counts(rows: &[Value]) {
    for row in rows.iter().filter(|row| names(row)[1] == "mlx5") {
        println!("{}\t{:.1}", names(row)[0], row["instructions"].as_f64().unwrap());
    }
}

/// A Markdown table that sets each row beside the better of libmlx5's two APIs, and the floor.
pub(crate) fn against(rows: &[Value], peer_file: &str) {
    let peer: Value = serde_json::from_slice(&std::fs::read(peer_file).unwrap()).unwrap();
    println!(
        "| Workload | Instructions | libmlx5 | Fewer | Floor | Of the floor | ns | libmlx5 | Quicker |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for row in rows {
        let [name, implementation] = names(row);
        let best = |among: &[&str], key: &str| {
            let theirs = peer["results"].as_array().unwrap().iter();
            let theirs =
                theirs.filter(|row| names(row)[0] == name && among.contains(&names(row)[1]));
            theirs.map(|row| row[key].as_f64().unwrap()).reduce(f64::min)
        };
        let label = if implementation == "mlx5" { "" } else { " with `lfence`" };
        let [count, ns] = ["instructions", "ns"].map(|key| row[key].as_f64().unwrap());
        let verbs = ["instructions", "ns"].map(|key| best(&["classic", "extended"], key));
        if let ([Some(their_count), Some(their_ns)], Some(floor)) =
            (verbs, best(&["floor"], "instructions"))
        {
            println!(
                "| `{name}`{label} | {count:.1} | {their_count:.0} | {:.1}× | {floor:.1} | {:.2} | {ns:.1} | {their_ns:.1} | {:.1}× |",
                their_count / count,
                count / floor,
                their_ns / ns,
            );
        } else {
            println!("| `{name}`{label} | {count:.1} | | | | | {ns:.1} | | |");
        }
    }
}
