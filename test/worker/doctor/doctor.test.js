import t from 'tap';
import { doctor } from '#worker/doctor/doctor.js';
import { selfCheck } from '#worker/doctor/self-check.js';
import { Cpu } from '#worker/onnx/cpu.js';
import { Runtime } from '#worker/onnx/runtime.js';

const runtime = new Runtime({ threads: 1 });
const failures = (...given) => selfCheck(runtime, ...given).flatMap(({ name, passed }) => (passed ? [] : name));

t.test('the doctor says what is missing and how to get it, and checks the CPU', async (t) => {
  const lines = [];
  t.ok(doctor({ device: 'auto' }, (line) => lines.push(line)));
  const report = lines.join('\n');
  t.match(report, /libonnxruntime_providers_cuda.so +missing/);
  t.match(report, /pip install .*onnxruntime-gpu/);
  for (const check of ['prefill', 'chunks', 'prefix copy', 'ragged decode', 'sampling']) {
    t.match(report, new RegExp(`${check} +ok`));
  }
  t.throws(() => doctor({ device: 'cuda' }, () => {}), /Cannot use cuda/);
});

t.test("the 16-bit graph and cache that CUDA uses pass, on the CPU's float16 kernels", async (t) => {
  for (const qkNorm of [true, false]) {
    const config = { heads: 6, kvHeads: 2, headSize: 32, qkNorm };
    t.same(failures(new Cpu(), { precision: 'float16', config }), []);
  }
});

t.test('a device that copies wrongly fails', async (t) => {
  class ShortCopies extends Cpu {
    copy(copies) {
      super.copy(copies.map((copy) => ({ ...copy, rows: 1 })));
    }
  }
  t.same(failures(new ShortCopies(), { precision: 'float32' }), ['prefix copy', 'ragged decode']);
});
