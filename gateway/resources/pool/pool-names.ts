/** The name of a model other than the first. It also names a folder and keys in the store. */
export function checkPoolName(name: string): string {
  if (/^[a-z\d][\w./-]{0,63}$/i.test(name) && name !== 'default') return name;
  const rule = 'up to 64 letters, digits and "_./-", that start with a letter or a digit and are not "default"';
  throw new Error(`${JSON.stringify(name)} cannot name a model. Use ${rule}.`);
}

/** Sorts `--worker` values by their `NAME=`. Those without are the first model's, whose name is empty. */
export function workersByPool(values: string[], pools: string[] = []): Map<string, string[]> {
  const named = values.map((value) => {
    const at = value.indexOf('=');
    return { pool: at < 0 ? '' : checkPoolName(value.slice(0, at)), address: value.slice(at + 1) };
  });
  const names = ['', ...pools, ...named.map(({ pool }) => pool)].sort();
  return new Map(names.map((name) => [name, named.filter(({ pool }) => pool === name).map(({ address }) => address)]));
}

/** Why a worker that was started for the pool `its` cannot join the pool `wanted`. */
export function otherPool(its: string, wanted: string): string {
  const flag = (pool: string) => (pool ? `--pool ${pool}` : 'no --pool');
  return `it was started with ${flag(its)}, and this model's workers have ${flag(wanted)}`;
}
