// A program that uses a volume with the JavaScript SDK.
const { Sandbox, Volume } = require("e2b");

async function main() {
  const volume = await Volume.create("js");
  await volume.makeDir("/a/b", { force: true });
  await volume.writeFile("/a/b/note", "written ");
  const sandbox = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
  await sandbox.commands.run("printf appended >>/mnt/data/a/b/note");
  console.log(JSON.stringify((await sandbox.getInfo()).volumeMounts));
  await sandbox.kill();

  const again = await Volume.connect((await Volume.list())[0].volumeId);
  console.log(await again.readFile("/a/b/note"));
  const { mode, mtime } = await again.updateMetadata("/a/b/note", { mode: 0o600 });
  console.log(mode.toString(8), mtime.getFullYear() > 2000, ...(await again.list("/a")).map((each) => each.type));
  await again.remove("/a");
  console.log(await again.exists("/a"), await Volume.destroy(volume.volumeId));
}

main();
