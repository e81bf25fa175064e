/** Stand-ins for separate machines: network namespaces that reach only each other, and programs with disks of their own. */
import { execFileSync } from 'node:child_process';
import { startProcess } from '../support/processes.js';

const ip = (words) => execFileSync('ip', words.split(' '));

/** Where each program finds its own copy of the model. */
export const MODEL = '/tmp/model';

/** Gives the program an empty /tmp but for the model, and makes the machine's own disks read-only for it. */
const OWN_DISK = `
  mount -t tmpfs own /dev/shm && cp -r "$0" /dev/shm/model && mount --bind /dev/shm /tmp &&
  for place in / "$HOME" "$PWD"; do mount -o remount,bind,ro "$(findmnt -no TARGET -T "$place" | tail -1)" || exit; done &&
  HOME=/tmp TMPDIR=/tmp exec "$@"`;

/**
 * Makes the host `hub`, and links each of `spokes` to it and to nothing else. Each spoke has its `address`, and the
 * `hub`'s address as it sees it. `start(command, args, options)` is startProcess on a host. All go when the process ends.
 */
export function makeHosts(hub, spokes, model) {
  const made = [];
  process.on('exit', () => made.forEach((namespace) => void ip(`netns delete ${namespace}`)));
  const host = (name) => {
    const namespace = `tokenwire-${process.pid}-${name}`;
    ip(`netns add ${namespace}`);
    made.push(namespace);
    const enter = ['netns', 'exec', namespace, 'unshare', '--mount', '--propagation', 'private'];
    const start = (command, args, options) =>
      startProcess('ip', [...enter, 'sh', '-c', OWN_DISK, model, command, ...args], options);
    ip(`-n ${namespace} link set lo up`);
    return { namespace, start };
  };
  const hosts = { [hub]: host(hub) };
  for (const [index, name] of spokes.entries()) {
    const [link, center] = [`link${index}`, hosts[hub].namespace];
    const spoke = { ...host(name), hub: `10.0.${index}.1`, address: `10.0.${index}.2` };
    ip(`-n ${center} link add ${link} type veth peer name ${link} netns ${spoke.namespace}`);
    for (const [namespace, address] of [
      [center, spoke.hub],
      [spoke.namespace, spoke.address],
    ]) {
      ip(`-n ${namespace} address add ${address}/30 dev ${link}`);
      ip(`-n ${namespace} link set ${link} up`);
    }
    hosts[name] = spoke;
  }
  return hosts;
}
