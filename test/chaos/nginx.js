import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { startProcess, until } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { get } from './traffic.js';

/**
 * nginx before two gateways. It tries the other only when it could not connect, so it hides no request that a gateway
 * dropped. It has no readiness probe of its own: `withhold(index)` stands in for a failed one, until `restore(index)`.
 */
export async function startNginx(t, port, gateways, idleTimeout = '60s') {
  const folder = temporaryFolder();
  const marker = (index) => join(folder, `unready-${index}`);
  const upstream = (name, members) => `
    upstream ${name} {
      ${members.map(({ address }) => `server ${address} max_fails=0;`).join(' ')}
      keepalive 64; keepalive_timeout ${idleTimeout};
    }`;
  const config = `
    daemon off; master_process off; pid nginx.pid; worker_rlimit_nofile 16384;
    events { worker_connections 8192; }
    http {
      access_log off;
      map $http_upgrade $connection_upgrade { default upgrade; "" ""; }
      ${['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map((name) => `${name}_temp_path ${name};`).join(' ')}
      ${upstream('both', gateways)} ${upstream('first', [gateways[0]])} ${upstream('second', [gateways[1]])}
      server {
        listen 127.0.0.1:${port} backlog=4096;
        set $ready both;
        if (-f ${marker(0)}) { set $ready second; }
        if (-f ${marker(1)}) { set $ready first; }
        location / {
          proxy_pass http://$ready; proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 1h;
          proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade;
          proxy_set_header Host $http_host; client_max_body_size 0;
          proxy_set_header X-Forwarded-For $remote_addr;
        }
      }
    }`;
  writeFileSync(join(folder, 'nginx.conf'), config);
  const nginx = startProcess('nginx', ['-p', folder, '-c', 'nginx.conf', '-e', 'stderr']);
  t.teardown(() => nginx.stop());
  const url = `http://127.0.0.1:${port}`;
  await until(() => get(url, '/is_paused'));
  return { url, withhold: (index) => writeFileSync(marker(index), ''), restore: (index) => rmSync(marker(index)) };
}
