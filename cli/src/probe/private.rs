//! Keeps what could identify a machine or its network out of a saved report.

use std::net::{IpAddr, SocketAddr};

use mlx5::sim::{Profile, Quirk};

const HIDDEN: &str = "(hidden)";
/// A syndrome has up to 8 digits. A MAC, a GUID or an address in memory has more.
const LONGEST_NUMBER: usize = 8;

/// What a report calls a device. A name can hold a PCI address, a GUID, a path or an IP address.
pub(super) fn device_name(name: &str) -> String {
    let mut parts = name.split([':', ',']).map(str::trim);
    match parts.next().unwrap_or_default() {
        "sim" => {
            let plain =
                |part: &&str| ["ib", "roce"].contains(part) || Quirk::from_name(part).is_some();
            let card = parts.clone().next().filter(|card| card.parse::<Profile>().is_ok());
            let words = [card.map_or("sim".into(), |card| format!("sim:{card}"))].into_iter();
            Vec::from_iter(words.chain(parts.filter(plain).map(String::from))).join(",")
        }
        "vfio" => "vfio".into(),
        name if name.strip_prefix("mlx5_").is_some_and(|number| number.parse::<u8>().is_ok()) => {
            name.into()
        }
        _ => "mlx5".into(),
    }
}

/// `text` without these device names, addresses of any kind, or the fields of a WQE's address vector.
pub(super) fn text(text: &str, names: &[String]) -> String {
    let text =
        names.iter().fold(text.to_owned(), |text, name| text.replace(name, &device_name(name)));
    let in_word = |c: char| c.is_ascii_alphanumeric() || ":._".contains(c);
    let (mut out, mut previous) = (String::new(), "");
    for piece in text.split_inclusive(|c| !in_word(c)) {
        let word = piece.trim_end_matches(|c| !in_word(c)).trim_end_matches([':', '.']);
        let word =
            if piece[word.len()..].starts_with("::") { &piece[..word.len() + 2] } else { word };
        let is_value = word.starts_with(|c: char| c.is_ascii_digit()) && names_address(previous);
        out += if is_value || is_address(word) { HIDDEN } else { word };
        out += &piece[word.len()..];
        if !word.is_empty() && !is_value {
            previous = word;
        }
    }
    out
}

/// Whether the numbers after this word are an address, as in `LID 7` or `rmac: [2, 0, ...]`.
fn names_address(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    ["lid", "rlid", "slid", "mac", "gid", "guid"].contains(&&*word)
        || word.starts_with("rmac")
        || word.starts_with("rgid")
}

fn is_address(word: &str) -> bool {
    let digits = word.trim_start_matches("0x");
    let is_hex = digits.chars().all(|c| c.is_ascii_hexdigit() || ":._".contains(c));
    let is_time = word.contains('.') && word.parse::<f64>().is_ok();
    word.parse::<IpAddr>().is_ok()
        || word.parse::<SocketAddr>().is_ok()
        || is_hex
            && !is_time
            && digits.chars().filter(char::is_ascii_hexdigit).count() > LONGEST_NUMBER
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_only_what_says_how_the_card_was_reached() {
        for (name, kept) in [
            ("mlx5_3", "mlx5_3"),
            ("rocex0002c90300a1b2c3", "mlx5"),
            ("vfio:0000:3b:00.0", "vfio"),
            ("sim", "sim"),
            ("sim:cx7,roce,udp=192.0.2.7,no-srq-events", "sim:cx7,roce,no-srq-events"),
            ("sim:/home/me/card.json,pcap=x.pcap", "sim"),
        ] {
            assert_eq!(device_name(name), kept);
        }
    }

    #[test]
    fn addresses_go_and_codes_stay() {
        let names = ["vfio:0000:3b:00.0".to_owned()];
        for (given, kept) in [
            ("no route to 192.0.2.7.", "no route to (hidden)."),
            (
                "from fe80::2:c9ff:fe00:1 to ::ffff:192.0.2.7, or 2001:db8::",
                "from (hidden) to (hidden), or (hidden)",
            ),
            ("02:00:7f:58:00:01 and 0x0002c90300a1b2c3", "(hidden) and (hidden)"),
            ("LID 7 is down", "LID (hidden) is down"),
            (
                "rlid: 0x1f, rmac: [2, 0, 9], sl: 3",
                "rlid: (hidden), rmac: [(hidden), (hidden), (hidden)], sl: 3",
            ),
            ("vfio:0000:3b:00.0 and 0000:3b:00.1", "vfio and (hidden)"),
        ] {
            assert_eq!(text(given, &names), kept);
        }
        let codes = "BAD_PARAM, syndrome 0x12345678, after 1.234567891 s: 0:480+1, filler 0:481+31";
        assert_eq!(text(codes, &names), codes);
    }
}
