// Stages a region of an array that is too large to bind, or puts it back. A thread copies one element.
% include "arrays.wgsl"

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  var rest = workgroup_number(id, grid) * {{ threads }}u + thread;
  if rest >= u32(v.count) { return; }
  var source = v.input_origin;
  var destination = v.output_origin;
% for axis in order
  source += i32(rest % u32(v.size{{ axis }})) * v.input_stride{{ axis }};
  destination += i32(rest % u32(v.size{{ axis }})) * v.output_stride{{ axis }};
  rest /= u32(v.size{{ axis }});
% endfor
  store_bits(destination, input_bits(source));
}
