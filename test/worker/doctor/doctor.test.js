import t from 'tap';
import { doctor } from '#worker/doctor/doctor.js';
import { selfCheck } from '#worker/doctor/self-check.js';
import { Cpu } from '#worker/onnx/cpu.js';
import { Runtime } from '#worker/onnx/runtime.js';
import { cpuOperators } from '../../support/real-engine.js';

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

t.test('a device that copies wrongly fails', async (t) => {
  class ShortCopies extends Cpu {
    copyWithin(buffers, copies) {
      super.copyWithin(buffers.slice(1), copies);
    }
  }
  t.same(failures(new ShortCopies(), { operators: cpuOperators() }), ['prefix copy', 'ragged decode']);
});
