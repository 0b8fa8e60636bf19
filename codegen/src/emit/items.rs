//! Types, their trait implementations and the reflection tables.

use super::{ALLOW, Emitter, PRM, doc, names, narrow, uint, widen};
use crate::{Count, Enum, Field, Kind, Layout, Role};

impl Emitter<'_> {
    pub(super) fn enumeration(&mut self, item: &Enum) {
        let (ty, raw) = (names::type_name(&item.name), uint(item.width));
        let docs = doc(&item.doc, &format!("Values of `{}`.", item.name));
        emit!(
            self,
            "\n{docs}\n#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]\n{ALLOW}\npub struct {ty}({raw});"
        );
        emit!(self, "{ALLOW}\nimpl {ty} {{");
        for variant in &item.variants {
            let value = format!("{:#x}_u64", variant.value);
            let docs = doc(&variant.doc, &format!("The value {:#x}.", variant.value));
            emit!(
                self,
                "    {docs}\n    pub const {}: Self = Self({});",
                names::constant(&variant.name),
                narrow(item.width, &value)
            );
        }
        let number = format!("{} as u64", widen(item.width, "self.0"));
        emit!(self, "    /// Wraps any value, named or not.");
        emit!(
            self,
            "    #[inline(always)] pub const fn from_raw(raw: {raw}) -> Self {{ Self(raw) }}"
        );
        emit!(self, "    /// The value as the device sees it.");
        emit!(self, "    #[inline(always)] pub const fn raw(self) -> {raw} {{ self.0 }}");
        emit!(self, "    /// The name of the value's constant, if it has one.");
        emit!(
            self,
            "    #[inline] pub fn name(self) -> ::core::option::Option<&'static str> {{ {PRM}::Enum::variant(self).map(|variant| variant.name()) }}\n}}"
        );

        emit!(self, "{ALLOW}\nimpl {PRM}::Enum for {ty} {{");
        emit!(
            self,
            "    const INFO: &'static {PRM}::reflect::EnumInfo = &{PRM}::rt::enum_info({:?}, {}, &[",
            item.name,
            item.width
        );
        for variant in &item.variants {
            emit!(
                self,
                "        {PRM}::rt::variant({:?}, {:?}, {:#x}),",
                names::constant(&variant.name),
                variant.doc,
                variant.value
            );
        }
        emit!(self, "    ]);\n    #[inline] fn to_u64(self) -> u64 {{ {number} }}\n}}");
        for format in ["Debug", "Display"] {
            self.formatter(format, &ty, "fmt_enum(*self, f)");
        }
        emit!(self, "{PRM}::__arbitrary!({ty});");
    }

    pub(super) fn layout(&mut self, layout: &Layout) {
        let (ty, bytes) = (names::type_name(&layout.name), layout.bits / 8);
        let command = self.schema.commands().iter().find(|command| command.input == layout.name);
        let docs = doc(&layout.doc, &format!("The layout `{}`.", layout.name));
        let zerocopy = ["FromBytes", "IntoBytes", "Immutable", "KnownLayout", "Unaligned"]
            .map(|name| format!("{PRM}::zerocopy::{name}"));
        emit!(self, "\n{docs}\n#[doc(alias = \"mlx5_ifc_{}_bits\")]", layout.name);
        emit!(self, "#[derive(Clone, Copy, PartialEq, Eq, {})]", zerocopy.join(", "));
        emit!(
            self,
            "#[zerocopy(crate = \"mlx5_prm::zerocopy\")]\n#[repr(transparent)]\n{ALLOW}\npub struct {ty}([u8; {bytes}]);"
        );

        emit!(
            self,
            "{ALLOW}\nimpl {ty} {{\n    /// The size, without any flexible tail.\n    pub const BYTES: usize = {bytes};"
        );
        match command {
            Some(command) => {
                emit!(self, "    /// Zeros, but for the opcode.");
                emit!(
                    self,
                    "    #[inline(always)] pub const fn new() -> Self {{ let mut this = Self([0; {bytes}]); this.0[0] = {:#x}; this.0[1] = {:#x}; this }}",
                    command.opcode >> 8,
                    command.opcode & 0xff
                );
            }
            None => emit!(
                self,
                "    /// All zeros.\n    #[inline(always)] pub const fn new() -> Self {{ Self([0; {bytes}]) }}"
            ),
        }
        emit!(self, "    /// Wraps bytes in the device's order.");
        emit!(
            self,
            "    #[inline(always)] pub const fn from_array(bytes: [u8; {bytes}]) -> Self {{ Self(bytes) }}"
        );
        emit!(self, "    /// The bytes in the device's order.");
        emit!(
            self,
            "    #[inline(always)] pub const fn to_array(self) -> [u8; {bytes}] {{ self.0 }}"
        );
        for field in layout.named_fields() {
            self.place(field);
            self.accessors(layout, field);
        }
        for split in &layout.splits {
            self.split(layout, split);
        }
        emit!(self, "}}");

        let places: Vec<_> = layout
            .named_fields()
            .map(|field| format!("Self::{}", names::place(&field.name)))
            .collect();
        emit!(self, "impl {PRM}::Layout for {ty} {{");
        emit!(
            self,
            "    const INFO: &'static {PRM}::reflect::LayoutInfo = &{PRM}::rt::layout_info({:?}, {:#x}, &[{}]);\n}}",
            layout.name,
            layout.bits,
            places.join(", ")
        );
        emit!(
            self,
            "impl ::core::default::Default for {ty} {{ #[inline(always)] fn default() -> Self {{ Self::new() }} }}"
        );
        self.formatter(
            "Debug",
            &ty,
            &format!("fmt_layout(<Self as {PRM}::Layout>::INFO, &self.0, f)"),
        );
        emit!(self, "{PRM}::__arbitrary!({ty});");
        if let Some(command) = command {
            let output = self.path(&command.output);
            emit!(self, "impl {PRM}::Command for {ty} {{\n    type Output = {output};");
            emit!(
                self,
                "    const OPCODE: {PRM}::CommandOpcode = {PRM}::CommandOpcode::from_raw({:#x});\n}}",
                command.opcode
            );
        }
    }

    /// Inline, so that only the crates that format a type spend time compiling that.
    fn formatter(&mut self, format: &str, ty: &str, call: &str) {
        emit!(self, "impl ::core::fmt::{format} for {ty} {{");
        emit!(
            self,
            "    #[inline] fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {{ {PRM}::rt::{call} }}\n}}"
        );
    }

    fn place(&mut self, field: &Field) {
        let kind = match &field.kind {
            Kind::Uint => "Uint".to_owned(),
            Kind::Unit(unit) => format!("{unit:?}"),
            Kind::Enum(name) => format!("Enum(<{} as {PRM}::Enum>::INFO)", self.path(name)),
            Kind::Layout(name) => format!("Layout({})", self.info(name)),
            Kind::Int => "Int".to_owned(),
            Kind::Pow2(power) => {
                format!("Pow2 {{ bias: {}, is_signed: {} }}", power.bias, power.is_signed)
            }
            Kind::Multiple { step, .. } => format!("Multiple {{ step: {step} }}"),
            Kind::Set(name) => format!("Set(<{} as {PRM}::Enum>::INFO)", self.path(name)),
        };
        let count = match field.count {
            Count::One => 1,
            Count::Array(count) => count,
            Count::Flexible => 0,
        };
        let Field { name, offset, width, .. } = field;
        let is_alias = field.role == Role::Alias;
        emit!(
            self,
            "    {}",
            doc("", &format!("The place of `{name}`: {width} bits at {offset:#x}."))
        );
        emit!(
            self,
            "    pub const {}: {PRM}::Field = {PRM}::rt::field({name:?}, {offset:#x}, {width}, {count}, {PRM}::reflect::Kind::{kind}, {is_alias});",
            names::place(name)
        );
    }

    fn info(&self, layout: &str) -> String {
        format!("<{} as {PRM}::Layout>::INFO", self.path(layout))
    }

    pub(super) fn tables(&mut self) {
        let schema = self.schema;
        emit!(
            self,
            "\n/// Every layout.\n{ALLOW}\npub static LAYOUTS: &[&{PRM}::reflect::LayoutInfo] = &["
        );
        for layout in schema.layouts() {
            emit!(self, "    {},", self.info(&layout.name));
        }
        emit!(
            self,
            "];\n/// Every command.\n{ALLOW}\npub static COMMANDS: &[{PRM}::reflect::CommandInfo] = &["
        );
        for command in schema.commands() {
            emit!(
                self,
                "    {PRM}::rt::command_info({:#x}, {}, {}),",
                command.opcode,
                self.info(&command.input),
                self.info(&command.output)
            );
        }
        emit!(self, "];");
    }
}
