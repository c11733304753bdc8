"""What has been billed stays as it was, whoever asks: Kimo, a script or a person at psql."""

from django.db import migrations

GUARDS = """
CREATE FUNCTION billing_refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '%', TG_ARGV[0] USING ERRCODE = 'integrity_constraint_violation';
END $$;

CREATE TRIGGER closed_is_kept BEFORE DELETE ON billing_invoice FOR EACH ROW
WHEN (OLD.state <> 'draft')
EXECUTE FUNCTION billing_refuse('A closed invoice cannot be removed.');

CREATE TRIGGER closed_is_unchanged BEFORE UPDATE ON billing_invoice FOR EACH ROW
WHEN (OLD.state <> 'draft' AND (
    to_jsonb(NEW) - '{state, reason, changed_at, due_at}'::text[]
        <> to_jsonb(OLD) - '{state, reason, changed_at, due_at}'::text[]
    OR (OLD.state, OLD.reason, OLD.changed_at) <> (NEW.state, NEW.reason, NEW.changed_at)
    AND (OLD.state, NEW.state) NOT IN (
        ('finalized', 'paid'), ('finalized', 'past_due'), ('finalized', 'void'), ('past_due', 'paid')
    )
))
EXECUTE FUNCTION billing_refuse('A closed invoice cannot be changed.');

CREATE TRIGGER only_added_to BEFORE UPDATE OR DELETE ON billing_credit FOR EACH ROW
EXECUTE FUNCTION billing_refuse('The ledger of credit is only ever added to.');

CREATE FUNCTION billing_only_in_a_draft() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    found_state text;
BEGIN
    -- The lock makes this wait for a closing that is under way, and then see it.
    FOR found_state IN
        SELECT state FROM billing_invoice WHERE id IN (OLD.invoice_id, NEW.invoice_id) FOR SHARE
    LOOP
        IF found_state <> 'draft' THEN
            RAISE EXCEPTION 'The lines and the usage of a closed invoice cannot be changed.'
            USING ERRCODE = 'integrity_constraint_violation';
        END IF;
    END LOOP;
    RETURN coalesce(NEW, OLD);
END $$;

CREATE TRIGGER only_in_a_draft BEFORE INSERT OR UPDATE OR DELETE ON billing_line FOR EACH ROW
EXECUTE FUNCTION billing_only_in_a_draft();

CREATE TRIGGER only_in_a_draft BEFORE INSERT OR UPDATE OR DELETE ON billing_usage FOR EACH ROW
EXECUTE FUNCTION billing_only_in_a_draft();
"""


class Migration(migrations.Migration):
    dependencies = [("billing", "0001_initial")]
    operations = [
        migrations.RunSQL([GUARDS], "DROP FUNCTION billing_refuse, billing_only_in_a_draft CASCADE")
    ]
