// For depthwise layers and others with short sums, where a tile would mostly multiply padding. A thread has a block of
// adjacent filters at a few pixels, and reads both operands through the cache. Neighbouring threads follow the output's
// memory order. With a block of one, it is the plain baseline.
% include "problem.wgsl"
% set each_filter, each_pixel = range(block.filters), range(block.pixels)

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let number = workgroup_number(id, grid) * {{ threads }}u + thread;
  let count = u32(v.{{ "filter_blocks" if filters_fastest else "pixel_spans" }});
  let first_row = i32(number {{ "%" if filters_fastest else "/" }} count) * {{ block.filters }};
  let first_pixel = i32(number {{ "/" if filters_fastest else "%" }} count);
  if first_row >= v.all_filters || first_pixel >= v.pixel_spans { return; }

% for i in each_filter
  let row{{ i }} = min(first_row + {{ i }}, v.all_filters - 1);
  let group{{ i }} = i32(u32(row{{ i }}) / u32(v.filters));
  let channel{{ i }} = group{{ i }} * {{ channels }};
  let filter{{ i }} = weight_row(group{{ i }}, row{{ i }} - group{{ i }} * v.filters);
  {% for j in each_pixel %}var sum{{ i }}_{{ j }}: f32; {% endfor +%}
% endfor
% for j in each_pixel
  let pixel{{ j }} = output_pixel(first_pixel + {{ j }} * v.pixel_spans);
  let window{{ j }} = window_of(pixel{{ j }});
% endfor

% set unrolled = taps if taps * block.filters * block.pixels <= 400 else 1
% set shared = block.filters if one_group else arrays.input.run
  for (var channel = 0; channel < {{ channels * multiplies }}; channel++) {
    for (var first_tap = 0u; first_tap < {{ taps }}u; first_tap += {{ unrolled }}u) {
% for t in range(unrolled)
      {
        let tap = tap_of(first_tap + {{ t }}u);
%   for i in each_filter
        let weight{{ i }} = weight_at(filter{{ i }} + weight_offset(channel, tap));
%     for j in each_pixel
%       if i % shared == 0
        let x{{ i }}_{{ j }} = patch_at(window{{ j }}, channel{{ i }} + channel, tap, true);
%       endif
        sum{{ i }}_{{ j }} = fma(weight{{ i }}, x{{ i - i % shared }}_{{ j }}{{ "[%d]" % (i % 4) if arrays.input.run == 4 }}, sum{{ i }}_{{ j }});
%     endfor
%   endfor
      }
% endfor
    }
  }

% for j in each_pixel
%   for i in range(0, block.filters, arrays.output.run)
  if first_pixel + {{ j }} * v.pixel_spans < v.pixels && first_row + {{ i }} < v.all_filters {
%     if arrays.output.run == 4
    store(vec4f({% for k in range(4) %}sum{{ i + k }}_{{ j }}, {% endfor %}), row{{ i }}, pixel{{ j }});
%     else
    store(sum{{ i }}_{{ j }}, row{{ i }}, pixel{{ j }});
%     endif
  }
%   endfor
% endfor
}
