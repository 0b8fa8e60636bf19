//! Every link within the manual leads somewhere.

use std::path::Path;

use mlx5_manual::{PAGES, Page, in_checkout};

/// The name by which a link finds a heading, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|&it| it.is_alphanumeric() || " -_".contains(it));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn leads_somewhere(from: &Page, link: &str) -> bool {
    let (path, heading) = link.split_once('#').unwrap_or((link, ""));
    let here = Path::new(from.path);
    let path = if path.is_empty() { here.into() } else { here.with_file_name(path) };
    let Ok(file) = in_checkout(path).canonicalize() else { return false };
    let is_it = |page: &&Page| in_checkout(page.path).canonicalize().is_ok_and(|it| it == file);
    let mut headings = PAGES.iter().filter(is_it).flat_map(|page| page.headings);
    heading.is_empty() || headings.any(|text| anchor(text) == heading)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let links = PAGES.iter().flat_map(|page| page.links.iter().map(move |link| (page, link)));
    let broken = links.filter(|(page, link)| !link.contains("://") && !leads_somewhere(page, link));
    assert_eq!(
        Vec::from_iter(broken.map(|(page, link)| format!("{}: {link}", page.path))),
        [""; 0]
    );
}

#[test]
fn a_broken_link_is_seen() {
    let page = PAGES.iter().find(|page| page.path == "docs/testing.md").unwrap();
    assert!(leads_somewhere(page, "../README.md#mlx5"));
    for link in ["../README.md#nowhere", "#nowhere", "nowhere.md"] {
        assert!(!leads_somewhere(page, link), "{link}");
    }
}
