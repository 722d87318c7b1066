// The bindings of every kernel. These files are Jinja templates: lines that start with % run when the source is made.
// Arrays are bound as 32-bit words, in runs of one or four elements, so no 16-bit feature of the adapter is needed.

struct Values {
% for name in values
  {{ name }}: i32,
% endfor
}
@group(0) @binding(0) var<uniform> v: Values;

% for name, array in arrays.items()
% set narrow = array.dtype != "float32"
% set word = ("vec2u" if narrow else "vec4u") if array.run == 4 else "atomic<u32>" if narrow and name == "output" else "u32"
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if name == "output" else "read" }}> {{ name }}: array<{{ word }}>;

// The bits of the run that starts at an element.
fn {{ name }}_bits(at: i32) -> {{ "vec4u" if array.run == 4 else "u32" }} {
% if not narrow
  return {{ name }}[u32(at) / {{ array.run }}u];
% elif array.run == 4
  return ({{ name }}[u32(at) / 4u].xxyy >> vec4u(0, 16, 0, 16)) & vec4u(0xffff);
% else
  let word = {{ "atomicLoad(&output[u32(at) / 2u])" if name == "output" else name + "[u32(at) / 2u]" }};
  return (word >> (u32(at) % 2u * 16u)) & 0xffffu;
% endif
}

fn {{ name }}_at(at: i32) -> {{ "vec4f" if array.run == 4 else "f32" }} {
  let bits = {{ name }}_bits(at);
% if array.run == 4
  return vec4f(from_{{ array.dtype }}(bits.x), from_{{ array.dtype }}(bits.y), from_{{ array.dtype }}(bits.z), from_{{ array.dtype }}(bits.w));
% else
  return from_{{ array.dtype }}(bits);
% endif
}
% endfor

fn store_bits(at: i32, bits: {{ "vec4u" if arrays.output.run == 4 else "u32" }}) {
% if arrays.output.dtype == "float32"
  output[u32(at) / {{ arrays.output.run }}u] = bits;
% elif arrays.output.run == 4
  output[u32(at) / 4u] = bits.xz | (bits.yw << vec2u(16));
% else
  // The other half of the word is another thread's, and only this one changes this half.
  atomicXor(&output[u32(at) / 2u], (bits ^ output_bits(at)) << (u32(at) % 2u * 16u));
% endif
}

fn from_float32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn from_bfloat16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn from_float16(bits: u32) -> f32 { return unpack2x16float(bits).x; }

// To nearest, ties to even. WGSL's own conversions may round either way, and are undefined past the type's range.
fn rounded_shift(bits: u32, count: u32) -> u32 {
  return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}
fn to_float32(x: f32) -> u32 { return bitcast<u32>(x); }
fn to_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(rounded_shift(bits, 16u), 0x7fc0u, (bits & 0x7fffffffu) > 0x7f800000u);
}
fn to_float16(x: f32) -> u32 {
  let magnitude = bitcast<u32>(x) & 0x7fffffffu;
  var bits = min(rounded_shift(magnitude - (112u << 23u), 13u), 0x7c00u);
  if magnitude < (113u << 23u) { bits = u32(round(abs(x) * 16777216.0)); }  // subnormal
  if magnitude > 0x7f800000u { bits = 0x7e00u; }
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// A dispatch has two dimensions, as one may be too short. Numbers from `v.workgroups` on have no work.
fn workgroup_number(id: vec3u, grid: vec3u) -> u32 { return id.y * grid.x + id.x; }
