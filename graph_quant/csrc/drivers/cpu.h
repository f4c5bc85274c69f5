// Which instruction sets this process may use. Each is false on another architecture.
#pragma once

namespace gq::cpu {

bool has_avx2();
bool has_avx_vnni();
bool has_avx512_vnni();
bool has_avx512_bfloat16();
// Also asks the operating system for the tiles' state, which it grants to the whole process.
bool has_amx();
bool has_neon_dot();
bool has_neon_i8mm();

}  // namespace gq::cpu
