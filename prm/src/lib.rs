//! Typed ConnectX hardware layouts, and parsers for WQEs and CQEs.
