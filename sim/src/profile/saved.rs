//! The file in which a card's capabilities are kept. `docs/capabilities.md` describes the format.

use std::io::{self, ErrorKind, Read, Write};

use mlx5_prm::{CapType, HcaCapUnion, u15};
use serde_json::{Value, json};
use zerocopy::IntoBytes;

use super::{Profile, Quirk};

const FORMAT: &str = "mlx5-capabilities";
const VERSION: u64 = 1;

/// Short enough that mail does not wrap the line.
const ROW_BYTES: usize = 32;

const LONGEST_FILE: usize = 4 << 20;
const MOST_PAGES: usize = 256;

impl Profile {
    /// Reads what [`write`](Self::write), `mlx5 caps --save` or `mlx5 probe --save` wrote.
    ///
    /// ```
    /// use mlx5_sim::Profile;
    ///
    /// let mut file = Vec::new();
    /// Profile::cx7().write(&mut file)?;
    /// assert_eq!(Profile::read(&file[..])?, Profile::cx7());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] for any other text, or more than 4 MiB or 256 pages.
    pub fn read(reader: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        reader.take(LONGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
        parse(&bytes).map_err(|why| io::Error::new(ErrorKind::InvalidData, why))
    }

    /// Writes the identity, the raw pages and any quirks, in a format that later versions will read.
    ///
    /// # Errors
    ///
    /// Those of `writer`.
    pub fn write(&self, mut writer: impl Write) -> io::Result<()> {
        let pages = self.page_types().filter_map(|which| {
            let (current, maximum) = self.page(which)?;
            let number = which.raw().value();
            Some(json!({"type": number, "current": rows(current), "maximum": rows(maximum)}))
        });
        let mut document = json!({
            "format": FORMAT,
            "version": VERSION,
            "device": self.name,
            "pci_device_id": self.device_id,
            "firmware": self.firmware,
            "pages": pages.collect::<Value>(),
        });
        let quirks = Vec::from_iter(
            Quirk::ALL.iter().filter(|&&quirk| self.has(quirk)).map(|quirk| quirk.name()),
        );
        if !quirks.is_empty() {
            document["quirks"] = quirks.into();
        }
        writer.write_all(format!("{document:#}\n").as_bytes())
    }
}

/// Without the rows of zeros at the end.
fn rows(page: &HcaCapUnion) -> Value {
    let used = page.as_bytes().iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    page.as_bytes().chunks(ROW_BYTES).take(used.div_ceil(ROW_BYTES)).map(hex::encode).collect()
}

fn parse(bytes: &[u8]) -> Result<Profile, String> {
    if bytes.len() > LONGEST_FILE {
        return Err(format!("longer than the limit of {} MiB", LONGEST_FILE >> 20));
    }
    let text = str::from_utf8(bytes).map_err(|_| "not UTF-8 text")?;
    // Editors add byte-order marks, and web pages indent with no-break spaces.
    let document: Value = serde_json::from_str(&text.replace(['\u{feff}', '\u{a0}'], " "))
        .map_err(|error| format!("not a whole file of `mlx5 caps --save`: {error}"))?;
    if document["format"] != FORMAT {
        return Err(format!("not a file of `mlx5 caps --save`: its `format` is not {FORMAT:?}"));
    }
    match member(&document, "version", Value::as_u64)? {
        VERSION => {}
        other => return Err(format!("the format's version is {other}; only {VERSION} is known")),
    }
    let firmware = |value: &Value| {
        value.as_array()?.iter().map(number).collect::<Option<Vec<_>>>()?.try_into().ok()
    };
    let mut profile = Profile::empty(member(&document, "device", Value::as_str)?)
        .with_device_id(member(&document, "pci_device_id", number)?)
        .with_firmware(member(&document, "firmware", firmware)?);

    // The pages stay as they were saved, and a later release's quirks are passed over.
    let names = document["quirks"].as_array().into_iter().flatten().filter_map(Value::as_str);
    names.filter_map(Quirk::from_name).for_each(|quirk| profile.quirks.add(quirk));

    let pages = member(&document, "pages", Value::as_array)?;
    if pages.len() > MOST_PAGES {
        return Err(format!("more pages than the limit of {MOST_PAGES}"));
    }
    for page in pages {
        let raw = member(page, "type", |value| u15::try_new(number(value)?).ok())?;
        let which = CapType::from_raw(raw);
        if profile.page(which).is_some() {
            return Err(format!("page {raw:#x} is there twice"));
        }
        let [current, maximum] = ["current", "maximum"]
            .map(|set| page_bytes(page, set).map_err(|why| format!("page {raw:#x}: {why}")));
        profile = profile.with_page(which, &current?, &maximum?);
    }
    match profile.page(CapType::GENERAL) {
        Some(_) => Ok(profile),
        None => Err("the general page, 0x0, is missing".into()),
    }
}

fn page_bytes(page: &Value, set: &str) -> Result<Vec<u8>, String> {
    let rows = member(page, set, Value::as_array)?;
    if rows.len() * ROW_BYTES > HcaCapUnion::BYTES {
        return Err(format!("`{set}` is longer than a page, {} bytes", HcaCapUnion::BYTES));
    }
    let mut bytes = vec![0; rows.len() * ROW_BYTES];
    for (index, (row, bytes)) in rows.iter().zip(bytes.chunks_mut(ROW_BYTES)).enumerate() {
        row.as_str().and_then(|row| hex::decode_to_slice(row, bytes).ok()).ok_or_else(|| {
            format!("row {} of `{set}` is not {} hexadecimal digits", index + 1, 2 * ROW_BYTES)
        })?;
    }
    Ok(bytes)
}

fn member<'a, T>(
    object: &'a Value,
    key: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<T, String> {
    read(&object[key]).ok_or_else(|| format!("`{key}` is missing or has a wrong value"))
}

fn number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}
