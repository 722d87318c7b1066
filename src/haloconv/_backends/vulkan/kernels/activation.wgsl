fn times_sigmoid(x: f32, y: f32) -> f32 {
  let decay = exp(-abs(y));
  return x * (select(1.0, decay, y < 0.0) / (1.0 + decay));
}

// erfc(z) = t * exp(polynomial(t) - z * z) with t = 1 / (1 + z / 2): the Chebyshev fit given in Numerical Recipes.
fn normal_cdf(x: f32) -> f32 {
  let t = 1.0 / (1.0 + min(abs(x), 1e4) * 0.35355339);
  var polynomial = 0.17087277;
% for coefficient in (-0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223)
  polynomial = fma(polynomial, t, {{ coefficient }});
% endfor
  let tail = 0.5 * t * exp(polynomial - 0.5 * x * x);
  return select(1.0 - tail, tail, x < 0.0);
}

fn activate_None(x: f32, slope: i32) -> f32 { return x; }
fn activate_relu(x: f32, slope: i32) -> f32 { return with_nan(select(x, 0.0, x < 0.0), x); }
fn activate_relu6(x: f32, slope: i32) -> f32 { return with_nan(clamp(x, 0.0, 6.0), x); }
fn activate_leaky_relu(x: f32, slope: i32) -> f32 { return select(x, x * bitcast<f32>(slope), x < 0.0); }
fn activate_silu(x: f32, slope: i32) -> f32 { return times_sigmoid(x, x); }
fn activate_gelu(x: f32, slope: i32) -> f32 { return x * normal_cdf(x); }
fn activate_gelu_tanh(x: f32, slope: i32) -> f32 { return times_sigmoid(x, x * fma(x * x, 0.07135482, 1.59576912)); }

// Drivers may take a comparison for a max, which drops a NaN. They leave integers alone.
fn with_nan(result: f32, x: f32) -> f32 { return select(result, x, (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u); }
