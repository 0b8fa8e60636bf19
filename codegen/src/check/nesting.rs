//! Checks that no layout contains itself or nests too deeply, so that others may recurse freely.

use std::collections::HashMap;

use crate::{Diagnostic, Kind, Layout, Schema, limits};

/// The first such mistake, if any.
pub(crate) fn check(schema: &Schema) -> Option<Diagnostic> {
    let mut walk = Walk { schema, path: Vec::new(), heights: HashMap::new() };
    schema.layouts().iter().find_map(|layout| walk.height(layout).err())
}

struct Walk<'a> {
    schema: &'a Schema,
    path: Vec<&'a str>,
    heights: HashMap<&'a str, usize>,
}

impl<'a> Walk<'a> {
    /// The number of levels from `layout` down, itself included.
    fn height(&mut self, layout: &'a Layout) -> Result<usize, Diagnostic> {
        let known = self.heights.get(&*layout.name).copied();
        if self.path.len() + known.unwrap_or(1) > limits::NESTING {
            let message = format!(
                "`{}` nests deeper than the limit of {} levels",
                self.path[0],
                limits::NESTING
            );
            return Err(Diagnostic::limit(&layout.location, message));
        }
        if let Some(height) = known {
            return Ok(height);
        }
        self.path.push(&layout.name);
        let mut height = 1;
        for field in &layout.fields {
            let Kind::Layout(name) = &field.kind else { continue };
            if let Some(start) = self.path.iter().position(|outer| outer == name) {
                let cycle = self.path[start..].join(" contains ");
                let message = format!(
                    "`{}.{}` makes a recursive type: {cycle} contains {name}",
                    layout.name, field.name
                );
                return Err(Diagnostic::new(&field.location, message));
            }
            if let Some(inner) = self.schema.layout(name) {
                height = height.max(1 + self.height(inner)?);
            }
        }
        self.path.pop();
        self.heights.insert(&layout.name, height);
        Ok(height)
    }
}
