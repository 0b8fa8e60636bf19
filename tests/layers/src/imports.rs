//! Follows each path to the module that defines it, and judges the imports that result.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::Files;
use crate::modules::{self, Modules, Segments};

/// For each module, the siblings that it imports, each with one place where it does.
type Graph<'a> = BTreeMap<&'a [String], BTreeMap<&'a [String], &'a str>>;

/// What the order of a crate's outermost modules means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// They are layers, the lowest first.
    Layers,
    /// Nothing: they must only be free of cycles.
    Any,
}

/// The upward imports and the cycles of the crate `name`, whose root file is in `source`.
pub fn layering(files: &Files, name: &str, source: &str, order: Order) -> Vec<String> {
    let is_layered = order == Order::Layers;
    let modules = modules::read(files, Path::new(source));
    let layers = &modules[&Segments::new()].children;
    let height = |module: &[String]| layers.iter().position(|layer| Some(layer) == module.first());
    let (mut found, mut graph) = (BTreeSet::new(), Graph::new());
    for (user, module) in modules.iter().filter(|(user, _)| !user.is_empty()) {
        for (path, place) in &module.paths {
            let mut route =
                Route { modules: &modules, name, through: Vec::new(), open: Vec::new() };
            let end = route.follow(user, path);
            let is_root = end.is_some_and(<[String]>::is_empty);
            if is_layered && is_root && module.globs.contains(path) {
                found.insert(format!("{place}: `{}` imports all of lib.rs", user[0]));
            }
            for used in route.through {
                let shared =
                    user.iter().zip(used).take_while(|(ours, theirs)| ours == theirs).count();
                if is_layered && height(used) > height(user) {
                    found.insert(format!(
                        "{place}: `{}` imports `{}`, which is above it",
                        user[0], used[0]
                    ));
                } else if (shared > 0 || !is_layered) && shared < user.len().min(used.len()) {
                    graph
                        .entry(&user[..=shared])
                        .or_default()
                        .entry(&used[..=shared])
                        .or_insert(place);
                }
            }
        }
    }
    found.into_iter().chain(cycles(&graph)).collect()
}

/// The resolution of one path.
struct Route<'a> {
    modules: &'a Modules,
    /// The crate's own name, by which its tests can reach it too.
    name: &'a str,
    /// The modules that the path names, or that re-exports lead it to.
    through: Vec<&'a [String]>,
    /// The look-ups under way, since globs and re-exports may form rings.
    open: Vec<(&'a [String], &'a str)>,
}

impl<'a> Route<'a> {
    /// The module that `path` names as a whole, if it does name one.
    fn follow(&mut self, from: &'a [String], path: &'a [String]) -> Option<&'a [String]> {
        let mut module = from;
        for (index, segment) in path.iter().enumerate() {
            module = match segment.as_str() {
                "self" => module,
                "super" => module.split_last()?.1,
                word if index == 0 && (word == "crate" || word == self.name) => &[],
                word => self.find(module, word)??,
            };
        }
        Some(module)
    }

    /// `None` if `module` has no such name, and `Some(None)` if it is an item.
    fn find(&mut self, module: &'a [String], name: &'a str) -> Option<Option<&'a [String]>> {
        let (modules, child) = (self.modules, [module, &[name.to_owned()]].concat());
        if let Some((child, _)) = modules.get_key_value(&child) {
            self.through.push(child);
            return Some(Some(child));
        } else if modules[module].defined.contains(name) {
            return Some(None);
        } else if self.open.contains(&(module, name)) {
            return None;
        }
        self.open.push((module, name));
        let found = match modules[module].bound.get(name) {
            Some(path) => Some(self.follow(module, path)),
            None => modules[module].globs.iter().find_map(|glob| {
                let before = self.through.len();
                let found = self.follow(module, glob).and_then(|source| self.find(source, name));
                self.through.truncate(if found.is_some() { usize::MAX } else { before });
                found
            }),
        };
        self.open.pop();
        found
    }
}

/// A shortest cycle through each module that lies on one, and on none that was already given.
fn cycles(graph: &Graph<'_>) -> Vec<String> {
    let (mut found, mut told) = (Vec::new(), BTreeSet::new());
    for &start in graph.keys() {
        if told.contains(start) {
            continue;
        }
        let Some(ring) = shortest_ring(graph, start) else { continue };
        let steps = ring.windows(2).map(|step| {
            let place = graph[step[0]][step[1]];
            format!("`{}` imports `{}` at {place}", step[0].join("::"), step[1].join("::"))
        });
        found.push(format!("a cycle: {}", steps.collect::<Vec<_>>().join(", and ")));
        told.extend(ring);
    }
    found
}

fn shortest_ring<'a>(graph: &Graph<'a>, start: &'a [String]) -> Option<Vec<&'a [String]>> {
    let (mut walks, mut seen) = (std::collections::VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(walk) = walks.pop_front() {
        for &next in graph.get(walk.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&walk[..], &[next]].concat();
            if next == start {
                return Some(longer);
            } else if seen.insert(next) {
                walks.push_back(longer);
            }
        }
    }
    None
}
