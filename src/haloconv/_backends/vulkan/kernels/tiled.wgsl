// Tiled implicit GEMM: filters [filter, term] times patches [pixel, term], where a term is one channel at one tap.
//
// Each step brings some terms of both to workgroup memory, as [stage][term][quad]; a quad is four adjacent filters or
// pixels. A row has one quad to spare, so that threads which store down a column hit different banks. The next step's
// loads are in flight, in registers, while this one is multiplied.
% include "problem.wgsl"
% set terms = channels * taps
% set quads = {"weight": tile.filters // 4, "input": tile.pixels // 4}

var<workgroup> weight_tile: array<array<array<vec4f, {{ quads.weight + 1 }}>, {{ tile.terms }}>, 2>;
var<workgroup> input_tile: array<array<array<vec4f, {{ quads.input + 1 }}>, {{ tile.terms }}>, 2>;

struct Term {
  number: i32,
  channel: i32,
  tap: vec3i,
  exists: bool,
}

fn term_at(number: u32) -> Term {
% set channel, tap = ("% " ~ channels, "/ " ~ channels) if channels_fastest else ("/ " ~ taps, "% " ~ taps)
  return Term(i32(number), i32(number {{ channel }}u), tap_of(number {{ tap }}u), {{ "true" if terms % tile.terms == 0 else "number < %du" % (terms * multiplies) }});
}

% set run_type = "vec4f" if arrays.weight.run == 4 else "f32"
fn filter_at(row: i32, term: Term) -> {{ run_type }} {
  var x: {{ run_type }};
  if term.exists { x = weight_at(row + {{ "term.number" if dense_terms else "weight_offset(term.channel, term.tap)" }}); }
  return x;
}

// A thread loads one quad of each operand, at every `slots`-th run of terms. Where memory runs along the terms, so do
// neighbouring threads, for 32 bytes.
% macro each_load(name)
%   set run, slots = arrays[name].run, tile.threads // quads[name]
%   for first in range(0, tile.terms, run * slots)
  if {{ "true" if run * slots <= tile.terms else "%s_term < %du" % (name, tile.terms) }} {
{{ caller(first, run) }}
  }
%   endfor
% endmacro

% macro fetch(step)
%   for name in quads
%     call(first, run) each_load(name)
    let term = term_at({{ step }} + {{ name }}_term + {{ first }}u);
%       for e in range(4)
    {{ name }}{{ first }}_{{ e }} = {{ "filter_at(row%d, term)" % e if name == "weight" else "patch_at(window%d, first_channel + term.channel, term.tap, term.exists)" % e }};
%       endfor
%     endcall
%   endfor
% endmacro

@compute @workgroup_size({{ tile.threads }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  var rest = workgroup_number(id, grid);
  if rest >= u32(v.workgroups) { return; }
  let tile_filter = i32(rest % u32(v.filter_tiles)) * {{ tile.filters }};
  rest /= u32(v.filter_tiles);
  let tile_pixel = i32(rest % u32(v.pixel_tiles)) * {{ tile.pixels }};
  let group = i32(rest / u32(v.pixel_tiles));
  let first_channel = group * {{ channels }};

% for name in quads
%   set run, slots = arrays[name].run, tile.threads // quads[name]
%   set lanes = [8 // run, slots] | min if along_terms[name] else 1
  let {{ name }}_quad = thread / {{ lanes }}u % {{ quads[name] }}u;
  let {{ name }}_term = (thread % {{ lanes }}u + thread / {{ lanes * quads[name] }}u * {{ lanes }}u) * {{ run }}u;
%   for first in range(0, tile.terms, run * slots)
  {% for e in range(4) %}var {{ name }}{{ first }}_{{ e }}: {{ "vec4f" if run == 4 else "f32" }}; {% endfor +%}
%   endfor
% endfor
% for e in range(4)
  let row{{ e }} = weight_row(group, min(tile_filter + i32(weight_quad) * 4 + {{ e }}, v.filters - 1));
  let window{{ e }} = window_of(output_pixel(tile_pixel + i32(input_quad) * 4 + {{ e }}));
% endfor

  // 32 neighbouring threads are 4 along the filters by 8 along the pixels, so they read few quads, and adjacent ones.
% set across = quads.input // (8 * tile.pixel_quads)
  let filter_quad = thread / {{ 32 * across }}u * {{ 4 * tile.filter_quads }}u + thread / 8u % 4u;
  let pixel_quad = thread / 32u % {{ across }}u * {{ 8 * tile.pixel_quads }}u + thread % 8u;
% for i in range(4 * tile.filter_quads)
  {% for j in range(tile.pixel_quads) %}var sums{{ i }}_{{ j }}: vec4f; {% endfor +%}
% endfor

% if terms > span
  // A running sum loses more the larger it is, so a long one starts afresh after each span. The registers have no room
  // for the totals, and an index that the driver cannot know keeps them out.
  var totals: array<f32, {{ tile.sums }} + 1>;
  let zero = u32(v.workgroups) >> 31u;
% endif
% macro each_sum()
%   for n in range(tile.sums)
      {{ caller("sums%d_%d[%d]" % (n // 4 // tile.pixel_quads, n // 4 % tile.pixel_quads, n % 4), "totals[zero + %du]" % n) }}
%   endfor
% endmacro

{{ fetch("0u") }}
  for (var first = 0u; first < {{ terms }}u; first += {{ span }}u) {
    let last = min(first + {{ span }}u, {{ terms + tile.terms - 1 }}u);
    for (var next = first + {{ tile.terms }}u; next <= last; next += {{ tile.terms }}u) {
      let stage = next / {{ tile.terms }}u % 2u;
% for name in quads
%   call(first, run) each_load(name)
%     for t in range(run)
      {{ name }}_tile[stage][{{ name }}_term + {{ first + t }}u][{{ name }}_quad] = vec4f(
          {%- for e in range(4) %}{{ name }}{{ first }}_{{ e }}{{ "[%d]" % t if run == 4 }}, {% endfor %});
%     endfor
%   endcall
% endfor
      // NVIDIA's driver runs masked loads fastest before the barrier, and others after it. The last step's are not used.
      {{ "workgroupBarrier();" if not masked }}
{{ fetch("select(next, 0u, next >= %du)" % terms) }}
      {{ "workgroupBarrier();" if masked }}
% for t in range(tile.terms)
      {
%   for j in range(tile.pixel_quads)
        let pixels{{ j }} = input_tile[stage][{{ t }}][pixel_quad + {{ 8 * j }}u];
%   endfor
%   for q in range(tile.filter_quads)
        let filters{{ q }} = weight_tile[stage][{{ t }}][filter_quad + {{ 4 * q }}u];
%   endfor
%   for i in range(4 * tile.filter_quads)
%     for j in range(tile.pixel_quads)
        sums{{ i }}_{{ j }} = fma(vec4f(filters{{ i // 4 }}[{{ i % 4 }}]), pixels{{ j }}, sums{{ i }}_{{ j }});
%     endfor
%   endfor
      }
% endfor
    }
% if terms > span
    {% call(sum, total) each_sum() %}{{ total }} += {{ sum }}; {{ sum }} = 0.0;{% endcall +%}
% endif
  }
% if terms > span
  {% call(sum, total) each_sum() %}{{ sum }} += {{ total }};{% endcall +%}
% endif

% set vectors = arrays.output.run == 4
  let row = tile_filter + i32(filter_quad) * 4;
% for j in range(tile.pixel_quads)
%   for e in range(1 if vectors and not channels_last_output else 4)
  {
    let number = tile_pixel + i32(pixel_quad + {{ 8 * j }}u) * 4 + {{ e }};
    let pixel = output_pixel(number);
%     for i in range(0, 4 * tile.filter_quads, 4 if vectors and channels_last_output else 1)
%       set my_row = "row + %d" % (i // 4 * 16 + i % 4)
    if number < v.pixels && {{ my_row }} < v.filters {
%       if vectors and channels_last_output
      store(vec4f({% for k in range(4) %}sums{{ i + k }}_{{ j }}[{{ e }}], {% endfor %}), group * v.filters + {{ my_row }}, pixel);
%       else
      store(sums{{ i }}_{{ j }}{{ "[%d]" % e if not vectors }}, group * v.filters + {{ my_row }}, pixel);
%       endif
    }
%     endfor
  }
%   endfor
% endfor
}
