//! Holds the listings against those of the release: no line may go, and none may come that makes a
//! demand of existing programs.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

/// A type may gain this, but not lose it.
const REPR_C: &str = "#[repr(C)] ";

/// The text of each listing, by the name of its file.
pub type Listings = BTreeMap<String, String>;

/// A member that a program must name to match, build or implement its parent.
pub struct Demand {
    pub listing: String,
    pub parent: String,
    pub member: String,
}

/// What breaks a program that was written against `released`.
pub fn breaks(released: &Listings, current: &Listings, demands: &[Demand]) -> Vec<String> {
    let (then, now) = (Side::new(released), Side::new(current));
    let mut found = Vec::new();
    for (listing, text) in released {
        // A function may become `const`, and a type may gain an auto trait.
        let kept = |line: &str| {
            let line = then.normal(line);
            let is_lack = line.starts_with("impl") && line.contains(" !core::");
            is_lack
                || now.has(listing, &line)
                || now.has(listing, &line.replacen("pub ", "pub const ", 1))
        };
        let gone = text.lines().filter(|line| !kept(line));
        found.extend(gone.map(|line| format!("{listing}: gone or changed: {line}")));
    }
    for Demand { listing, parent, member } in demands {
        let parent = now.normal(parent).replace(REPR_C, "");
        if then.has(listing, &parent) && !then.has(listing, &now.normal(member)) {
            found.push(format!("{listing}: new, and programs would have to name it: {member}"));
        }
    }
    found
}

/// The listings of one version.
struct Side<'a> {
    public_modules: HashSet<&'a str>,
    lines: HashSet<(String, String)>,
}

impl<'a> Side<'a> {
    fn new(listings: &'a Listings) -> Self {
        let all =
            listings.iter().flat_map(|(name, text)| text.lines().map(move |line| (name, line)));
        let public_modules = all.clone().filter_map(|(_, line)| line.strip_prefix("pub mod "));
        let mut side = Self { public_modules: public_modules.collect(), lines: HashSet::new() };
        let forms = |(name, line): (&String, &str)| {
            [line, &line.replace(REPR_C, "")].map(|form| (name.clone(), side.normal(form)))
        };
        side.lines = all.flat_map(forms).collect();
        side
    }

    fn has(&self, listing: &str, normal: &str) -> bool {
        self.lines.contains(&(listing.to_owned(), normal.to_owned()))
    }

    /// `line` without what no program can write: private modules, the names of parameters, and the
    /// number of a tuple struct's private fields.
    fn normal(&self, line: &str) -> String {
        static PATH: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\b((mlx5\w*)(?:::[a-z]\w*)+)(::[A-Z])").unwrap());
        static PARAMETER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\(|, )[a-z_]\w*: ").unwrap());
        static PRIVATE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\(|, )_(, _)+\)").unwrap());
        let line = PRIVATE.replace_all(line, "${1}_)");
        let line = PATH.replace_all(&line, |path: &Captures<'_>| {
            let module = if self.public_modules.contains(&path[1]) { 1 } else { 2 };
            format!("{}{}", &path[module], &path[3])
        });
        PARAMETER.replace_all(&line, "$1").into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = "\
pub mod mlx5::raw
pub enum mlx5::Mtu
pub mlx5::Mtu::Bytes256
pub struct mlx5::raw::Ring
impl !core::marker::Sync for mlx5::Qp
#[repr(C)] pub struct mlx5::Pair(pub u8, _)
pub fn mlx5::Qp::post(&mut self, cookie: u64) -> mlx5_prm::wqe::send::Wqe
pub trait mlx5::Payload: mlx5::request::payload::Write";

    fn after(from: &str, to: &str, demands: &[Demand]) -> Vec<String> {
        assert!(RELEASED.contains(from));
        let side = |text: &str| Listings::from([("a".to_owned(), text.to_owned())]);
        breaks(&side(RELEASED), &side(&RELEASED.replace(from, to)), demands)
    }

    #[test]
    fn what_no_program_can_see_may_change() {
        for (from, to) in [
            ("request::payload::", "ring::payload::sealed::"),
            ("wqe::send::", "parse::"),
            ("cookie", "tag"),
            ("pub fn", "pub const fn"),
            ("pub struct mlx5::raw", "#[repr(C)] pub struct mlx5::raw"),
            ("!core", "core"),
            (", _)", ", _, _)"),
            ("Ring", "Ring\npub struct mlx5::New"),
        ] {
            assert_eq!(after(from, to, &[]), [""; 0], "{to}");
        }
    }

    #[test]
    fn what_a_program_can_see_may_not() {
        for (from, to) in [
            ("raw::Ring", "Ring"),
            ("u64", "u32"),
            ("#[repr(C)] ", ""),
            ("pub u8, _", "_, _"),
            ("&mut self", "self"),
            ("pub fn", "pub unsafe fn"),
            ("pub enum", "#[non_exhaustive] pub enum"),
            ("pub mlx5::Mtu::Bytes256\n", ""),
        ] {
            assert_eq!(after(from, to, &[]).len(), 1, "{to}");
        }
    }

    #[test]
    fn only_a_new_type_may_make_new_demands() {
        let count = |(parent, member): (&str, &str)| {
            after(
                "",
                "",
                &[Demand { listing: "a".into(), parent: parent.into(), member: member.into() }],
            )
            .len()
        };
        let cases = [
            ("pub enum mlx5::Mtu", "pub mlx5::Mtu::Bytes256"),
            ("pub enum mlx5::Mtu", "pub mlx5::Mtu::Bytes8192"),
            ("#[repr(C)] pub enum mlx5::Mtu", "pub mlx5::Mtu::Bytes8192"),
            ("pub enum mlx5::New", "pub mlx5::New::One"),
        ];
        assert_eq!(cases.map(count), [0, 1, 1, 0]);
    }
}
