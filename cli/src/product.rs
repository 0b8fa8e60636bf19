//! What a PCI device id is sold as. The driver never asks: it goes by a card's capabilities.

/// The product with this id, if Linux's `mlx5_core` lists it.
pub(crate) fn name(pci_device_id: u16) -> Option<&'static str> {
    Some(match pci_device_id {
        0x1011 => "Connect-IB",
        0x1012 => "Connect-IB virtual function",
        0x1013 => "ConnectX-4",
        0x1014 => "ConnectX-4 virtual function",
        0x1015 => "ConnectX-4 Lx",
        0x1016 => "ConnectX-4 Lx virtual function",
        0x1017 => "ConnectX-5",
        0x1018 => "ConnectX-5 virtual function",
        0x1019 => "ConnectX-5 Ex",
        0x101a => "ConnectX-5 Ex virtual function",
        0x101b => "ConnectX-6",
        0x101c => "ConnectX-6 virtual function",
        0x101d => "ConnectX-6 Dx",
        // Every later card's virtual functions have this one id.
        0x101e => "ConnectX family mlx5Gen virtual function",
        0x101f => "ConnectX-6 Lx",
        0x1021 => "ConnectX-7",
        0x1023 => "ConnectX-8",
        0x1025 => "ConnectX-9",
        0x1027 => "ConnectX-10",
        0x2101 => "ConnectX-10 NVLink-C2C",
        0xa2d2 => "BlueField integrated ConnectX-5",
        0xa2d3 => "BlueField integrated ConnectX-5 virtual function",
        0xa2d6 => "BlueField-2 integrated ConnectX-6 Dx",
        0xa2dc => "BlueField-3 integrated ConnectX-7",
        0xa2df => "BlueField-4 integrated ConnectX-8",
        _ => return None,
    })
}

/// As [`name`], for people.
pub(crate) fn shown(pci_device_id: u16) -> &'static str {
    name(pci_device_id).unwrap_or("an unknown card")
}
