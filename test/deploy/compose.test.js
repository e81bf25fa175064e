import { readFileSync } from 'node:fs';
import t from 'tap';
import { needs } from '../support/programs.js';
import { DEPLOY } from './chart.js';
import { composeServices } from './compose.js';

const dockerfile = readFileSync(`${DEPLOY}Dockerfile`, 'utf8');

t.test('the Compose files are valid, and build stages that exist', needs('docker-compose'), async (t) => {
  t.throws(() => composeServices(['compose.yaml']), { stderr: /Set TOKENWIRE_ADMIN_KEY/ });
  const cpu = composeServices(['compose.yaml'], { TOKENWIRE_ADMIN_KEY: 'key' });
  t.match(cpu.gateway, { ports: [{ host_ip: '127.0.0.1' }], volumes: [{ type: 'volume', target: '/weights' }] });

  const cuda = composeServices(['compose.yaml', 'compose.cuda.yaml'], {
    WEIGHTS_ROOT: '/runs',
    TOKENWIRE_ADMIN_KEY: 'key',
  });
  t.match(cuda.gateway.volumes[0], { type: 'bind', source: '/runs', target: '/runs', read_only: true });
  t.ok(cuda.gateway.command.includes('--weights-root=/runs'));
  t.equal(cuda.gateway.environment.TOKENWIRE_ADMIN_KEY, 'key');
  for (const { build } of [cpu.gateway, cpu.worker, cuda.worker]) t.match(dockerfile, `FROM base AS ${build.target}\n`);
});

t.test('the CUDA image has the onnxruntime version that the worker is written for', async (t) => {
  const version = JSON.parse(readFileSync(`${DEPLOY}../package.json`)).dependencies['onnxruntime-node'];
  t.match(dockerfile, `onnxruntime-gpu[cuda,cudnn]==${version}'`);
  t.match(dockerfile, `libonnxruntime.so.${version}\n`);
});
