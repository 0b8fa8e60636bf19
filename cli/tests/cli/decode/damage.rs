//! What happens to a log on its way to a bug report.

use super::formats::{NCCL, REFUSAL, UCX, command_trace, ethernet, kernel_bytes};
use super::*;
use crate::{file, mlx5};

fn every_format() -> String {
    libmlx5("a1", REFUSED_READ)
        + &kernel_bytes()
        + &ethernet()
        + UCX
        + NCCL
        + REFUSAL
        + &command_trace()
}

fn fields(records: &[Value]) -> Vec<(&Value, &Value)> {
    records.iter().map(|record| (&record["kind"], &record["fields"])).collect()
}

/// Each variant must give the records of the clean log. They share one run of the program.
#[track_caller]
fn check_same(name: &str, variants: impl IntoIterator<Item = String>) {
    let clean = records(every_format());
    assert_eq!(clean.len(), 10);
    let variants: Vec<_> = variants.into_iter().collect();
    let all = mlx5(&["decode", "--json", &file(name, variants.concat())]).json();
    let mut found = all["records"].as_array().unwrap().chunks(clean.len());
    for variant in &variants {
        assert_eq!(fields(found.next().unwrap_or_default()), fields(&clean), "{variant}");
    }
    assert_eq!(found.next(), None);
}

fn map_lines(change: impl Fn(&str) -> String) -> String {
    every_format().lines().map(|line| change(line) + "\n").collect()
}

/// Breaks `text` between words, as a mail client does.
fn wrap(text: &str, width: usize) -> String {
    let mut lines = vec![String::new()];
    for word in text.split_whitespace() {
        match lines.last_mut().unwrap() {
            line if line.len() + word.len() < width => *line += &format!(" {word}"),
            _ => lines.push(format!(" {word}")),
        }
    }
    lines.iter().map(|line| format!(">{line}\n")).collect()
}

#[test]
fn prefixes_quoting_and_case_change_nothing() {
    let prefixes = [
        "> > ",
        ">>",
        "\t",
        "# ",
        "120: ",
        "4,77,1234567,-;",
        "[1,12]<stderr>:",
        "Dec 10 10:10:10 a1 kernel: ",
        "2031-01-02T03:04:05.678901Z ",
    ];
    let prefixed = prefixes.map(|prefix| map_lines(|line| format!("{prefix}{line}")));
    let others = [
        every_format().to_uppercase(),
        every_format().to_lowercase(),
        every_format().replace('\n', "\r\n"),
        every_format().replace('\n', "\r"),
        every_format().replace('\n', "\n\n"),
        every_format().replace('\n', "\\n"),
        every_format().replace(' ', "\u{a0}"),
        every_format().replace('=', "=3D"),
        wrap(&every_format(), 50).replace('>', "&gt;").replace('<', "&lt;").replace(' ', "&nbsp;"),
        map_lines(|line| format!("\x1b[1;31m{line}\x1b[0m")),
        map_lines(|line| format!("{{\"log\":\"{line}\\n\",\"stream\":\"stderr\"}}")),
        map_lines(|line| {
            format!("{line}\nDMAR: fault addr afe64000\nCode: {}<0f> 0b", "48 8b 00 00 ".repeat(9))
        }),
    ];
    check_same("decode_prefixes.log", prefixed.into_iter().chain(others));
}

#[test]
fn lines_may_be_wrapped_or_reflowed_at_any_width() {
    let widths = || (20..100).chain([10_000]);
    let wrapped =
        widths().map(|width| every_format().lines().map(|line| wrap(line, width)).collect());
    check_same(
        "decode_wrapped.log",
        wrapped.chain(widths().map(|width| wrap(&every_format(), width))),
    );
}

#[test]
fn a_terminal_or_mail_may_break_lines_inside_words() {
    let fold = |width, mark| {
        map_lines(|line| {
            let pieces: Vec<_> =
                line.as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
            pieces.join(mark)
        })
    };
    check_same("decode_folded.log", (30..140).map(|width| fold(width, "\n")));
    check_same("decode_quoted_printable.log", (70..77).map(|width| fold(width, "=\n")));
}

#[test]
fn byte_order_marks_and_stray_bytes_change_nothing() {
    let log = dword_rows("", REFUSED_READ);
    let utf16: Vec<_> =
        format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let unmarked = utf16[2..].to_vec();
    for input in [
        format!("\u{feff}{log}").into_bytes(),
        utf16,
        unmarked,
        [b"\xe9\0\xff\n", log.as_bytes()].concat(),
    ] {
        check(&records(input), &["cqe qpn=4d2"]);
    }
}

#[test]
fn rows_are_known_without_their_header() {
    let log = [
        dword_rows("[ 1.5] ", REFUSED_READ),
        byte_rows("", &dword_rows("", BAD_RECEIVE)),
        format!("{REFUSED_READ}\n"),
        "00000510 0004d203 00000008 00000000\n00007f00 00001000 00005511 00000000\n00000100 00006622 00007e00 00002000\n".into(),
        dword_rows("", "00001111 22223333 100004d2 00051100"),
        command_rows(1, "05000000 00abcdef 00000000 00000000"),
    ];
    let found = records(log.concat());
    check(
        &found,
        &[
            "cqe qpn=4d2",
            "cqe qpn=1f00",
            "cqe qpn=4d2",
            "wqe opcode=10 rkey=5511",
            "cqe opcode=0 wqe_counter=5",
            "command status=5 !opcode",
        ],
    );
    assert!(found.iter().all(|record| has_note(record, "no header")));
}

#[test]
fn other_hex_is_not_taken_for_a_dump() {
    let mut state = 1_u32;
    let mut random = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        format!("{:08x} ", state.rotate_left(13).wrapping_mul(0x9e37_79b9))
    };
    let dwords: String = (0..20_000).map(|_| random()).collect();
    let log = wrap(&dwords, 40) + &byte_rows("", &dwords) + &dword_rows("", ZERO_DWORDS);
    let run = mlx5(&["decode", &file("decode_random.log", log)]);
    assert_eq!(run.status, 1, "{run:?}");
    assert!(run.stdout.contains("Line 1 has hex") && run.stdout.contains("--as"), "{run:?}");
}

#[test]
fn lost_repeated_overlong_and_glued_rows() {
    let header = "mlx5: a1: got completion with error:\n";
    let log = [
        format!("{header}{ZERO_DWORDS}\nlast message repeated 2 times\n{REFUSED_READ}\n"),
        format!("{header}{ZERO_DWORDS}\n{}", dword_rows("", REFUSED_READ)),
        format!(
            "{header}{ZERO_DWORDS}\n00000000 00000000 00000000\n{ZERO_DWORDS}\n{REFUSED_READ}\n"
        ),
        format!("{header}{}", dword_rows("", &format!("{REFUSED_READ}2031-01-02 another process"))),
        kernel_bytes().replace(" 00\n", " 00 00\n"),
    ];
    let found = records(log.concat());
    let read = "cqe syndrome=13 qpn=4d2 wqe_counter=21";
    check(&found, &[read, read, read, read, "cqe qpn=1f00"]);
    assert!(has_note(&found[0], "missing") && has_note(&found[4], "more than 16 bytes"));
}

#[test]
fn a_dump_that_is_cut_short_is_named_and_spoils_no_other() {
    let cut = format!("mlx5: a1: got completion with error:\n{ZERO_DWORDS}\n{ZERO_DWORDS}\n...\n");
    let run = decode(&[], &cut);
    assert!(run.status == 1 && run.stdout.contains("rows are missing"), "{run:?}");
    let found = records(cut + &libmlx5("a2", REFUSED_READ));
    check(&found, &["incomplete", "cqe qpn=4d2"]);
    assert_eq!(found[1]["host"], "a2");

    let gap: String = ethernet()
        .lines()
        .filter(|line| !line.contains("20: cc"))
        .map(|line| format!("{line}\n"))
        .collect();
    let found = records(gap);
    check(&found, &["cqe", "wqe qpn=777 ds=4 !byte_count"]);
    assert!(has_note(&found[1], "only 32 of the WQE's 64 bytes"));
}

#[test]
fn a_message_that_is_cut_short_takes_nothing_from_the_next() {
    let log = "NET/IB: Got completion with error 12, opcode 0\n\
               NET/IB: Got completion with error 4, opcode 0, len 0, vendor err 81\n\
               CREATE_CQ(0x400) op_mod(0x0) failed, status bad par\n\
               mlx5_core: command failed, status limits exceeded(0x8), syndrome 0x1234\n";
    check(
        &records(log),
        &[
            "cqe syndrome=15 !vendor_err_synd",
            "cqe syndrome=4",
            "command_failure opcode=400 !status",
            "command_failure status=8",
        ],
    );
}

#[test]
fn interleaved_output_is_sorted_by_its_source() {
    let mix = |a: &str, b: &str| {
        a.lines().zip(b.lines()).map(|(a, b)| format!("{a}\n{b}\n")).collect::<String>()
    };
    let tag =
        |tag, log: String| log.lines().map(|line| format!("{tag}{line}\n")).collect::<String>();
    let ranks = mix(
        &tag("[1,1]:", libmlx5("a1", REFUSED_READ)),
        &tag("[1,2]:", libmlx5("a2", BAD_RECEIVE)),
    );
    let other_ucx = UCX.replace("4100", "4200").replace("0x13", "0x15").replace("0xabc", "0xdef");
    let other_slot = command_trace()
        .replace("cmd[2]", "cmd[3]")
        .replace("04d2", "0999")
        .replace("abcdef", "111111");
    let found = records(ranks + &mix(UCX, &other_ucx) + &mix(&command_trace(), &other_slot));
    check(
        &found,
        &[
            "cqe qpn=4d2",
            "cqe qpn=1f00",
            "cqe syndrome=13 qpn=abc",
            "wqe qpn=abc",
            "cqe syndrome=15 qpn=def",
            "wqe qpn=def",
            "command qpn=4d2",
            "command qpn=999",
            "command syndrome=abcdef",
            "command syndrome=111111",
        ],
    );
    assert_eq!((&found[0]["host"], &found[1]["host"]), (&"a1".into(), &"a2".into()));

    // With no tags, both errors are still found, and the doubt is stated.
    let found = records(mix(&libmlx5("a1", REFUSED_READ), &libmlx5("a2", BAD_RECEIVE)));
    assert!(
        found.len() == 2
            && found.iter().all(|record| record["kind"] == "cqe" && has_note(record, "mixed")),
        "{found:#?}"
    );
}

#[test]
fn a_long_log_keeps_every_record_and_its_line() {
    let log = every_format().repeat(300);
    let (lines, clean) = (every_format().lines().count() as u64, records(every_format()));
    let all = mlx5(&["decode", "--json", &file("decode_long.log", log)]).json();
    let found = all["records"].as_array().unwrap();
    assert_eq!(found.len(), 300 * clean.len());
    for (index, record) in found.iter().enumerate() {
        let (round, expected) = ((index / clean.len()) as u64, &clean[index % clean.len()]);
        assert_eq!(record["line"], expected["line"].as_u64().unwrap() + round * lines);
        assert_eq!((&record["fields"], &record["host"]), (&expected["fields"], &expected["host"]));
    }
}
