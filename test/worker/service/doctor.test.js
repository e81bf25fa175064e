import t from 'tap';
import { doctor } from '#worker/service/doctor.js';

t.test('the doctor says what is missing and how to get it, and checks the CPU', async (t) => {
  const lines = [];
  t.ok(doctor({ device: 'auto' }, (line) => lines.push(line)));
  const report = lines.join('\n');
  t.match(report, /libonnxruntime_providers_cuda.so +missing/);
  t.match(report, /pip install .*onnxruntime-gpu/);
  for (const check of ['prefill', 'shared blocks', 'decode', 'after an update', 'after a wake', 'sampling']) {
    t.match(report, new RegExp(`${check} +ok`));
  }
  t.match(report, /generated mixture of experts.*routed experts +ok.*generated hybrid.*adapters +ok/s);
  t.match(report, /tokens\/s.* \d+ in decode/);
  t.throws(() => doctor({ device: 'cuda' }, () => {}), /Cannot use cuda/);
});
