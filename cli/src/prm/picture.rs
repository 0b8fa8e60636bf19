//! Draws a layout as hardware manuals do: a row for each dword, with bit 31 on the left.

use std::io::{self, Write};

use mlx5_codegen::{Count, Field, Layout, Role};

const DWORD: u32 = 32;

/// Characters for one bit, with its left border.
const BIT_COLUMNS: usize = 3;

/// Part of a row that belongs to one field.
struct Cell<'a> {
    bits: u32,
    /// Absent for reserved bits.
    name: Option<&'a str>,
}

pub(super) fn draw(layout: &Layout, out: &mut impl Write) -> io::Result<()> {
    let owners: Vec<_> = layout
        .fields
        .iter()
        .filter(|field| field.role == Role::Named && field.bits() > 0)
        .collect();
    let margin = format!("{:#04x}", layout.bits / 8).len() + 3;
    let scale: String = (0..DWORD).rev().map(|bit| format!("{bit:>BIT_COLUMNS$}")).collect();
    writeln!(out, "{:margin$}{scale}", "")?;
    let rule = format!("{:margin$}{}+", "", "+--".repeat(DWORD as usize));

    let mut offset = 0;
    while offset < layout.bits {
        let rest = &owners[owners.partition_point(|field| field.end() <= offset)..];
        let (name, end) = owner_at(rest, offset, layout.bits);
        writeln!(out, "{rule}")?;
        write!(out, "{:>width$} ", format!("{:#04x}", offset / 8), width = margin - 1)?;
        // Dwords that one field fills are drawn as one row.
        let dwords = (end - offset) / DWORD;
        if dwords > 1 {
            let label = format!("{} ({dwords} dwords)", name.unwrap_or("reserved"));
            row(&[Cell { bits: DWORD, name: Some(&label) }], margin, out)?;
        } else {
            row(&cells(rest, offset, layout.bits), margin, out)?;
        }
        offset += dwords.max(1) * DWORD;
    }
    writeln!(out, "{rule}")?;

    for field in layout
        .named_fields()
        .filter(|field| field.role == Role::Alias || field.count == Count::Flexible)
    {
        let what = if field.role == Role::Alias { "also" } else { "then" };
        writeln!(
            out,
            "{:margin$}{what} {}: {} at bit {:#x}",
            "",
            field.name,
            field.type_text(),
            field.offset
        )?;
    }
    Ok(())
}

/// Who has the bit at `offset`, and up to where. No field of `fields` ends before it.
fn owner_at<'a>(fields: &[&'a Field], offset: u32, size: u32) -> (Option<&'a str>, u32) {
    match fields.first() {
        Some(field) if field.offset <= offset => (Some(&field.name), field.end()),
        Some(field) => (None, field.offset),
        None => (None, size),
    }
}

fn cells<'a>(mut fields: &[&'a Field], start: u32, size: u32) -> Vec<Cell<'a>> {
    let (mut cells, mut offset, limit) = (Vec::new(), start, size.min(start + DWORD));
    while offset < limit {
        let (name, end) = owner_at(fields, offset, size);
        cells.push(Cell { bits: end.min(limit) - offset, name });
        fields = &fields[usize::from(name.is_some())..];
        offset = end;
    }
    cells
}

/// A name too long for its cell goes below the row, keyed by the number of the cell's first bit.
fn row(cells: &[Cell<'_>], margin: usize, out: &mut impl Write) -> io::Result<()> {
    let (mut notes, mut left) = (Vec::new(), DWORD);
    for cell in cells {
        let width = cell.bits as usize * BIT_COLUMNS - 1;
        match cell.name {
            None => write!(out, "|{:.<width$}", "")?,
            Some(name) if name.len() <= width => write!(out, "|{name:^width$}")?,
            Some(name) => {
                write!(out, "|{:^width$}", left - 1)?;
                notes.push(format!("{:>2} {name}", left - 1));
            }
        }
        left -= cell.bits;
    }
    writeln!(out, "|")?;
    let mut line = String::new();
    for note in notes {
        if !line.is_empty() && line.len() + note.len() >= DWORD as usize * BIT_COLUMNS {
            writeln!(out, "{:margin$} {}", "", std::mem::take(&mut line).trim_end())?;
        }
        line += &format!("{note}  ");
    }
    if line.is_empty() { Ok(()) } else { writeln!(out, "{:margin$} {}", "", line.trim_end()) }
}
