//! The top level of a header: includes, conditionals, constants and layouts.

use std::ops::ControlFlow;
use std::path::{Component, Path};

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::Reader;
use crate::{Diagnostic, Error, Location, Source, limits};

/// A node of the C syntax tree, with the source that it came from.
#[derive(Clone, Copy)]
pub(super) struct Syntax<'a> {
    pub(super) node: Node<'a>,
    source: &'a Source,
}

impl<'a> Syntax<'a> {
    pub(super) fn root(tree: &'a Tree, source: &'a Source) -> Self {
        Self { node: tree.root_node(), source }
    }

    pub(super) fn kind(self) -> &'a str {
        self.node.kind()
    }

    pub(super) fn text(self) -> &'a str {
        self.source.text().get(self.node.byte_range()).unwrap_or("")
    }

    pub(super) fn location(self) -> Location {
        self.source.locate(self.node.byte_range())
    }

    pub(super) fn child(self, field: &str) -> Option<Self> {
        self.node.child_by_field_name(field).map(|node| Self { node, ..self })
    }

    /// The named children, without comments.
    pub(super) fn children(self) -> Vec<Self> {
        let mut cursor = self.node.walk();
        let nodes = self.node.named_children(&mut cursor).filter(|node| node.kind() != "comment");
        nodes.map(|node| Self { node, ..self }).collect()
    }

    /// Refuses to go below this node if it is already `depth` levels down.
    pub(super) fn descend(self, depth: usize) -> Result<usize, Error> {
        if depth < limits::NESTING {
            return Ok(depth + 1);
        }
        let message = format!("this nests deeper than the limit of {} levels", limits::NESTING);
        Err(Diagnostic::new(&self.location(), message).into())
    }
}

/// Parses C, or gives up on text so far from C that recovering from its errors would take minutes.
pub(super) fn parse_c(text: &str) -> Option<Tree> {
    // The parser reports progress after a fixed amount of work, so this bound does not depend on time.
    const REPORTS_WHILE_LOST: usize = 2000;
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_c::LANGUAGE.into()).expect("the grammar suits the parser");
    let mut lost = 0;
    let mut watch = |state: &ParseState| {
        lost += usize::from(state.has_error());
        if lost > REPORTS_WHILE_LOST { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let mut read = |offset: usize, _| text.as_bytes().get(offset..).unwrap_or(&[]);
    parser.parse_with_options(
        &mut read,
        None,
        Some(ParseOptions::new().progress_callback(&mut watch)),
    )
}

/// Expands the two kernel macros that occur inside layouts. Line numbers stay as they were.
fn expand_macros(text: &str) -> String {
    let text = text.replace(" __packed;", ";");
    let mut pieces = text.split("DECLARE_FLEX_ARRAY(");
    let mut expanded = pieces.next().unwrap_or("").to_owned();
    for piece in pieces {
        let call = piece
            .split_once(')')
            .and_then(|(arguments, rest)| Some((arguments.split_once(',')?, rest)));
        // A `#define` of the macro itself is left alone.
        expanded += &match call.filter(|(_, rest)| rest.starts_with(';')) {
            Some(((element, name), rest)) => {
                format!(
                    "struct {{ struct {{}} __empty_{}; {element} {name}[]; }}{rest}",
                    name.trim()
                )
            }
            None => format!("DECLARE_FLEX_ARRAY({piece}"),
        };
    }
    expanded
}

impl Reader<'_> {
    pub(super) fn file(&mut self, source: &Source, depth: usize) -> Result<(), Error> {
        self.bytes_read += source.text().len();
        if self.bytes_read > limits::SOURCE_BYTES {
            return Err(Error::too_long(&self.header.name));
        }
        let source = Source::new(source.name(), &expand_macros(source.text()));
        let tree =
            parse_c(source.text()).ok_or_else(|| Error::in_file(source.name(), "this is not C"))?;
        self.item(Syntax::root(&tree, &source), depth)
    }

    fn item(&mut self, item: Syntax<'_>, depth: usize) -> Result<(), Error> {
        let inner = match item.kind() {
            "preproc_include" => return self.include(item, depth),
            "struct_specifier" | "union_specifier" => return self.definition(item),
            "preproc_def" | "preproc_function_def" | "preproc_call" | "enum_specifier" => {
                self.define(item);
                return Ok(());
            }
            // The grammar takes all that follows `#ifdef __cplusplus` and `extern "C" {` for their content.
            "preproc_ifdef"
                if item.child("name").is_some_and(|name| name.text() == "__cplusplus") =>
            {
                item.children()
            }
            "preproc_if" | "preproc_ifdef" => self.active_branch(item),
            "declaration" | "type_definition" | "function_definition" => {
                item.child("type").into_iter().collect()
            }
            "translation_unit" | "linkage_specification" | "declaration_list" => item.children(),
            "ERROR" => {
                self.damaged(item);
                item.children()
            }
            _ => return Ok(()),
        };
        let depth = item.descend(depth)?;
        inner.into_iter().try_for_each(|inner| self.item(inner, depth))
    }

    fn include(&mut self, item: Syntax<'_>, depth: usize) -> Result<(), Error> {
        let quoted = item.child("path").filter(|path| path.kind() == "string_literal");
        let (Some(directory), Some(quoted)) = (self.directory, quoted) else { return Ok(()) };
        let name = Path::new(quoted.text().trim_matches('"'));
        let path = directory.join(name);
        // A header may name a file beside or below it, but cannot have just any file read.
        let is_beside =
            name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if is_beside
            && path.is_file()
            && path.canonicalize().is_ok_and(|path| self.included.insert(path))
        {
            self.file(&Source::open(path)?, depth)?;
        }
        Ok(())
    }
}
