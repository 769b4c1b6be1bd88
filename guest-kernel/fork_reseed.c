// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Reseeds the random generator of a restored guest before any process runs.
 *
 * The stock driver of the generation id reseeds from a work queue, while processes draw the numbers
 * that every other copy of the guest draws. So the VMM also leaves the platform interrupt pending on
 * each processor, which must take it before its next instruction in user mode.
 */
#include <linux/acpi.h>
#include <linux/init.h>
#include <linux/io.h>
#include <linux/random.h>
#include <linux/spinlock.h>
#include <linux/string.h>
#include <asm/irq.h>

/* As in vmm/src/layout.rs. */
#define GENERATION_ID_ADDRESS 0xfe000000
#define GENERATION_ID_BYTES 16

static const u8 *generation_id;
static u8 last_id[GENERATION_ID_BYTES];
/* Keeps the other processors here until the first has reseeded. */
static DEFINE_RAW_SPINLOCK(reseed_lock);

static void reseed_if_restored(void)
{
	raw_spin_lock(&reseed_lock);
	if (memcmp(last_id, generation_id, sizeof(last_id))) {
		memcpy(last_id, generation_id, sizeof(last_id));
		add_vmfork_randomness(last_id, sizeof(last_id));
	}
	raw_spin_unlock(&reseed_lock);
}

static int __init fork_reseed_init(void)
{
	/* The emulated host has no such device. */
	if (!acpi_dev_present("VMGENCTR", NULL, -1))
		return 0;
	generation_id = memremap(GENERATION_ID_ADDRESS, GENERATION_ID_BYTES, MEMREMAP_WB);
	if (!generation_id)
		return -ENOMEM;
	x86_platform_ipi_callback = reseed_if_restored;
	return 0;
}
late_initcall(fork_reseed_init);
