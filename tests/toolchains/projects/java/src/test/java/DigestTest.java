public class DigestTest {
    @org.junit.Test
    public void knownValue() throws Exception {
        org.junit.Assert.assertTrue(Digest.of("abc").startsWith("ba7816bf"));
    }
}
