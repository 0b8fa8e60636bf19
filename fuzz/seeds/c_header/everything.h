#ifndef GUARD
#define GUARD
#define COUNT (1 << 1)
enum { MLX5_CMD_OP_ASK = 0x123, NEXT };
struct mlx5_ifc_part_bits { u8 a[0x1]; u8 reserved_at_1[0xf]; };
union mlx5_ifc_either_bits { struct mlx5_ifc_part_bits parts[COUNT]; u8 word[0x20]; };
struct mlx5_ifc_ask_in_bits {
	u8 opcode[0x10];
	union { u8 uid[0x10]; struct { u8 x[8]; u8 y[8]; }; };
#if defined(GUARD) && COUNT > 1
	struct { union mlx5_ifc_either_bits e; } inner;
#endif
	DECLARE_FLEX_ARRAY(struct mlx5_ifc_part_bits, tail);
};
struct mlx5_ifc_ask_out_bits { u8 status[0x8]; u8 reserved_at_9[0x18]; u8 pas[][0x40]; };
#endif
