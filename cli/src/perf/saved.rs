//! `--out_json`: a file that the scripts which read perftest's can read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use mlx5::Mtu;
use serde_json::{Map, Value, json};

use super::figures::Row;
use super::form::{Figure, Form};
use super::plan::{AtomicType, Plan, Verb};
use crate::device::is_model;

/// Replaces the file, which like perftest's holds one size.
pub(super) fn write(
    file: &Path,
    plan: &Plan,
    mtu: Mtu,
    device: &str,
    form: &Form,
    row: &Row,
    load: Option<f64>,
) -> Result<()> {
    let switch = |is_on: bool| if is_on { "ON" } else { "OFF" };
    let document = json!({
        "test_info": {
            "test": test_name(plan),
            "Dual_port": "OFF",
            "Device": device,
            "Software_model": is_model(device),
            "Number_of_qps": plan.qp,
            "Transport_type": "IB",
            "Connection_type": plan.connection.name(),
            "Using_SRQ": switch(plan.shares_receives()),
            "TX_depth": plan.tx_depth,
            "RX_depth": plan.rx_depth,
            "Post_List": plan.post_list,
            "CQ_Moderation": plan.cq_mod(),
            "Mtu": mtu.bytes(),
            "Max_inline_data": plan.inline_size(),
            "rdma_cm_QPs": switch(plan.rdma_cm),
            "Data_ex_method": "Ethernet",
        },
        "results": results(form, row, load),
    });
    fs::write(file, format!("{document:#}\n"))
        .with_context(|| format!("cannot write {}", file.display()))
}

fn test_name(plan: &Plan) -> String {
    let verb = match (plan.test.verb(), plan.atomic_type) {
        (Verb::Send, _) => "Send",
        (Verb::Write, _) => "RDMA_Write",
        (Verb::Read, _) => "RDMA_Read",
        (Verb::Atomic, AtomicType::FetchAndAdd) => "Atomic_FETCH_AND_ADD",
        (Verb::Atomic, AtomicType::CmpAndSwap) => "Atomic_CMP_AND_SWAP",
    };
    let words = [
        (true, verb),
        (plan.has_immediate(), "imm"),
        (plan.bidirectional, "Bidirectional"),
        (plan.post_list > 1, "Post_List"),
        (true, if plan.test.is_latency() { "Latency_Test" } else { "BW_Test" }),
    ];
    Vec::from_iter(words.into_iter().filter_map(|(applies, word)| applies.then_some(word)))
        .join("_")
}

fn results(form: &Form, row: &Row, load: Option<f64>) -> Value {
    let (bytes, iterations, figures) = row.columns(form.report_gbits);
    let keys: &[&str] = match row {
        Row::Bandwidth { .. } => &["BW_peak", "BW_average", "MsgRate"],
        Row::Latency { .. } => {
            &["t_min", "t_max", "t_typical", "t_avg", "t_stdev", "percentile_99", "percentile_99.9"]
        }
    };
    let mut results = Map::from_iter([
        ("MsgSize".into(), bytes.into()),
        ("n_iterations".into(), iterations.into()),
    ]);
    let alone = form.output.and_then(|figure| {
        let key = match figure {
            Figure::Bandwidth => "bw_avg",
            Figure::MessageRate => "msgRate_avg",
            Figure::Latency => "avg_lat",
        };
        Some((key, *figures.get(figure.column())?))
    });
    let named =
        keys.iter().copied().zip(figures).chain(alone).chain(load.map(|it| ("CPU_util", it)));
    results.extend(named.map(|(key, figure)| (key.into(), figure.into())));
    results.into()
}
