"""Render the field of fit_sdf.py by sphere tracing, with shadows, in one kernel.

    python samples/trace_sdf.py [FOLDER] [--size N]

Each thread follows one ray and calls the model at every step. It writes traced.png into FOLDER.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image

import fusefield

TRACER = """
struct Point { float x, y, z; };
__device__ Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ Point operator*(float s, Point a) { return {s * a.x, s * a.y, s * a.z}; }
__device__ float dot(Point a, Point b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ Point unit(Point a) { return rsqrtf(dot(a, a)) * a; }

// One copy of the model serves all calls.
__device__ __noinline__ float distance_at(const float* params, Point p) {
  const float inputs[] = {p.x, p.y, p.z};
  float distance;
  field(params, inputs, &distance);
  return distance;
}

// Moves p along the ray to the surface. False if it leaves the box [-1, 1]^3 first.
__device__ bool march(const float* params, Point& p, Point ray) {
  for (int step = 0; step < 128; ++step) {
    const float outside = fmaxf(fabsf(p.x), fmaxf(fabsf(p.y), fabsf(p.z))) - 1;
    if (outside > 2) return false;
    const float distance = outside > 0 ? outside + 0.05f : distance_at(params, p);
    if (distance < 5e-4f) return true;
    p = p + distance * ray;
  }
  return false;
}

__device__ Point normal_at(const float* params, Point p) {
  const Point corners[] = {{1, -1, -1}, {-1, -1, 1}, {-1, 1, -1}, {1, 1, 1}};
  Point sum = {};
  for (const Point corner : corners) sum = sum + distance_at(params, p + 4e-3f * corner) * corner;
  return unit(sum);
}

__global__ void trace(const float* params, unsigned char* pixels, int size) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size * size) return;
  Point p = {1.3f, 1.6f, 2.4f};
  const Point ahead = unit(-1 * p), right = unit({-ahead.z, 0, ahead.x});
  const Point down = unit(Point{0, -1, 0} + ahead.y * ahead), light = unit({-0.4f, 1, 0.6f});
  const float u = (i % size + 0.5f) / size - 0.5f, v = (i / size + 0.5f) / size - 0.5f;

  Point colour = {1, 1, 1};
  if (march(params, p, unit(ahead + 0.66f * (u * right + v * down)))) {
    const Point normal = normal_at(params, p);
    p = p + 0.01f * normal;
    const float sun = march(params, p, light) ? 0 : fmaxf(dot(normal, light), 0);
    colour = (0.2f + 0.12f * normal.y + 0.68f * sun) * Point{0.95f, 0.55f, 0.2f};
  }
  pixels[3 * i] = 255 * sqrtf(colour.x);
  pixels[3 * i + 1] = 255 * sqrtf(colour.y);
  pixels[3 * i + 2] = 255 * sqrtf(colour.z);
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Render fit_sdf.py's field in one kernel.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path("sdf"))
    parser.add_argument("--size", type=int, default=1024)
    args = parser.parse_args()
    if not 1 <= args.size <= 2**14:
        parser.error(f"--size must be from 1 to {2**14}")
    source, picture = args.folder / "field.pt", args.folder / "traced.png"
    if not source.is_file():
        parser.error(f"there is no field.pt in {args.folder}: run samples/fit_sdf.py first")
    if picture.exists() and picture.samefile(source):
        parser.error(f"the input {source} would be overwritten, because {picture} is a link to it")
    if not torch.cuda.is_available():
        parser.error("a kernel needs an NVIDIA GPU; fit_sdf.py's picture.png is made without one")

    saved = torch.load(source, map_location="cpu", weights_only=True)
    config = saved["config"]
    field = fusefield.NetworkWithInputEncoding(3, 1, config["encoding"], config["network"])
    field.load_state_dict(saved["state"])

    trace = fusefield.compile_kernel(field.device_function("field") + TRACER, "trace")
    pixels = torch.empty(args.size, args.size, 3, dtype=torch.uint8, device=field.params.device)
    trace(args.size**2, field.params, pixels, args.size)
    Image.fromarray(pixels.cpu().numpy()).save(picture)
    print(f"The picture is in {picture}")


if __name__ == "__main__":
    main()
